"""Other projects' trainers, made fault tolerant.

Each module imports its own trainer, an optional extra, and uses ftrt's public API alone.
"""
