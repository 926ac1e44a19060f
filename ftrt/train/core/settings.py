"""A Manager's arguments, checked and completed from the environment."""

import os
import socket
from dataclasses import dataclass
from enum import Enum

from ftrt import _args, _env, _limits
from ftrt.coord.messages import MAX_NAME_LENGTH, MAX_RANKS


class WorldSizeMode(Enum):
    DYNAMIC = 0
    """Every replica of the quorum contributes."""
    FIXED_WITH_SPARES = 1
    """Exactly `min_replica_size` contribute. The rest follow along, ready to take over."""


@dataclass(frozen=True)
class Settings:
    name: str
    rank: int
    world_size: int
    min_replica_size: int
    spares: bool
    overlap: bool
    init_sync: bool
    max_retries: int | None
    timeout_s: float
    quorum_timeout_s: float
    """With its retries."""
    connect_timeout_s: float
    heartbeat_interval_s: float
    lighthouse_address: str | None
    hostname: str | None
    port: int | None
    store_host: str | None
    store_port: int | None
    store_prefix: str
    """The same in all ranks of a replica, which a made-up `name` is not."""
    as_torchft: bool = False
    """The script expects torchft's timing. docs/migrating.md has what that changes."""

    @property
    def spans_machines(self) -> bool:
        """Whether some of the replica's ranks may be on another machine."""
        return _env.text("LOCAL_WORLD_SIZE") != str(self.world_size)

    @property
    def layout(self) -> str:
        ranks = f"{self.world_size} rank{'s' * (self.world_size > 1)}"
        return f"{ranks}, {self.min_replica_size} contributing replicas" if self.spares else ranks


def place_in_replica(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size is None:
        world_size = _env.integer("WORLD_SIZE", 1, MAX_RANKS) or 1
    world_size = _args.whole("world_size", world_size, 1, MAX_RANKS)
    if rank is None:
        rank = 0 if world_size == 1 else _env.integer("RANK", 0, world_size - 1)
    return _args.whole("rank (or RANK)", rank, 0, world_size - 1), world_size


def replica_name(replica_id: str | None) -> str:
    if replica_id is None or replica_id == "":
        group = _env.checked("REPLICA_GROUP_ID", _limits.text(MAX_NAME_LENGTH - len("replica_")))
        return f"replica_{group}" if group else f"{socket.gethostname()}-{os.getpid()}"
    return _limits.text(MAX_NAME_LENGTH).argument("replica_id", str(replica_id))
