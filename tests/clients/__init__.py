"""Checks against torchft and torchtitan themselves. `make test` needs neither, and runs none."""
