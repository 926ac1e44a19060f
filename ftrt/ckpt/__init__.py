"""Moving a replica's state to another replica, or to disk."""

from ftrt.ckpt.http import HTTPTransport
from ftrt.ckpt.pg import PGTransport
from ftrt.ckpt.transport import CheckpointTransport

__all__ = ["CheckpointTransport", "HTTPTransport", "PGTransport"]
