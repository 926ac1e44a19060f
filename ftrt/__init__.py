"""Fault-tolerant distributed training for PyTorch."""
