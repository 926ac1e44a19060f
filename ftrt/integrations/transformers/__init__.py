"""Hugging Face's Trainer, made fault tolerant. docs/trainers.md is the manual."""

from ftrt.integrations.transformers.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
