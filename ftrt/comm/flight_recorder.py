"""Dumps of PyTorch's flight recorder, one folder for each quorum that was aborted."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch._C import _distributed_c10d as c10d

from ftrt import _env

if TYPE_CHECKING:
    from ftrt.comm.generation import Membership

logger = logging.getLogger("ftrt.comm")


class FlightRecorder:
    def __init__(self, membership: "Membership", dump_function: str) -> None:
        self._membership = membership
        self._dump = getattr(c10d, dump_function, None)
        prefix = _env.text("TORCH_FR_DUMP_TEMP_FILE") or _env.text(
            "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"
        )
        wanted = _env.flag("FTRT_TRIGGER_FR_ON_ABORT")
        self._enabled = bool(prefix) if wanted is None else wanted
        self._prefix = prefix or "flight_recorder"

    def _global_ranks(self) -> list[int]:
        membership = self._membership
        stride, offset = membership.group_world_size or 1, membership.group_rank or 0
        ranks = membership.global_ranks or []
        if len(ranks) == membership.world_size:
            return ranks
        return [rank * stride + offset for rank in range(membership.world_size)]

    def label(self, options: Any) -> None:
        """Name the group in a back end's options, so that its records can be told apart."""
        if self._enabled:
            membership = self._membership
            options.group_name = f"ftrt_quorum_{membership.quorum_id}_{membership.group_rank or 0}"
            options.global_ranks_in_group = self._global_ranks()

    def dump(self) -> None:
        if not self._enabled or self._dump is None:
            return
        folder = Path(os.path.expanduser(f"{self._prefix}_quorum_{self._membership.quorum_id}"))
        path = folder / f"rank_{self._global_ranks()[self._membership.rank]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._dump(includeStackTraces=False))
            logger.info("wrote the flight recorder to %s", path)
        except (OSError, RuntimeError) as error:  # the abort must go on
            logger.warning("could not write the flight recorder to %s: %s", path, error)
