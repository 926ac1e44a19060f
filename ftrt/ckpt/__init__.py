"""Moving a replica's state to another replica."""

from ftrt.ckpt.http import HTTPTransport
from ftrt.ckpt.transport import CheckpointTransport

__all__ = ["CheckpointTransport", "HTTPTransport"]
