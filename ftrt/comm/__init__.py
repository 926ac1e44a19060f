"""Process groups whose members can change, and collectives over them."""

from ftrt.comm.gloo import ProcessGroupGloo
from ftrt.comm.group import ProcessGroup

__all__ = ["ProcessGroup", "ProcessGroupGloo"]
