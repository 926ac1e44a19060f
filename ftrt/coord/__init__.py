"""Agreement on who trains together. Nothing here imports torch."""

from ftrt.coord.lighthouse_server import LighthouseServer

__all__ = ["LighthouseServer"]
