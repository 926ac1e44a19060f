"""The public clients. Each has one connection, closed with it, and no thread of its own."""

import json
import weakref
from collections.abc import Hashable
from datetime import timedelta

from ftrt.coord import wire
from ftrt.coord.custom import results
from ftrt.coord.custom.channel import Channel
from ftrt.coord.custom.messages import (
    MAX_DATA_BYTES,
    Attend,
    Beat,
    Card,
    GetMetadata,
    RankAttend,
    RankVote,
    Seen,
    ToAssembly,
    ToGathering,
)
from ftrt.errors import ConfigError

_TO_LIGHTHOUSE, _TO_MANAGER = wire.Decoder(ToAssembly), wire.Decoder(ToGathering)


def _as_json(data: dict[Hashable, object] | None) -> str:
    if data is None:
        return ""
    if not isinstance(data, dict):
        raise TypeError(f"data must be a dict, not {type(data).__name__}")
    try:
        text = json.dumps(data, separators=(",", ":"))
    except TypeError as error:
        raise TypeError(f"data must be JSON: {error}") from None
    if len(text) > MAX_DATA_BYTES:
        raise ConfigError(f"data is {len(text)} bytes as JSON; the limit is {MAX_DATA_BYTES}")
    return text


class LighthouseClient:
    """Asks a lighthouse for quorums. Threads may share it, and it may speak for several ids."""

    def __init__(self, addr: str, connect_timeout: timedelta) -> None:
        self.addr, self.connect_timeout = addr, connect_timeout
        self._channel = Channel(addr, "the lighthouse", _TO_LIGHTHOUSE, connect_timeout, True)
        self._seen: dict[str, Seen] = {}
        weakref.finalize(self, self._channel.close).atexit = False

    def quorum(
        self,
        replica_id: str,
        timeout: timedelta,
        address: str | None = "",
        store_address: str | None = "",
        step: int | None = 0,
        world_size: int | None = 0,
        shrink_only: bool | None = False,
        data: dict[Hashable, object] | None = None,
    ) -> results.Quorum:
        """Wait for the next quorum that includes `replica_id`. Its members get all of the rest."""
        card = Card(
            replica_id,
            address or "",
            store_address or "",
            world_size or 0,
            bool(shrink_only),
            _as_json(data),
        )
        seen = self._seen.get(replica_id, Seen())
        granted, members = self._channel.call(
            lambda serial: Attend(serial, card, step or 0, seen), timeout, "quorum"
        )
        self._seen[replica_id] = Seen(granted.decision.quorum_id, granted.decision.size)
        return results.quorum_of(members, granted.decision)

    def heartbeat(self, replica_id: str, timeout: timedelta = timedelta(seconds=5)) -> None:
        """Keep `replica_id` alive for another heartbeat timeout, so that rounds wait for it."""
        self._channel.call(lambda serial: Beat(serial, replica_id), timeout, "answer")


class ManagerClient:
    """One rank's connection to a `ManagerServer`."""

    def __init__(self, addr: str, connect_timeout: timedelta) -> None:
        self._channel = Channel(addr, "the manager server", _TO_MANAGER, connect_timeout, False)
        weakref.finalize(self, self._channel.close).atexit = False

    def _quorum(
        self,
        group_rank: int,
        step: int,
        checkpoint_metadata: str,
        shrink_only: bool,
        init_sync: bool,
        commit_failures: int,
        timeout: timedelta,
    ) -> results.QuorumResult:
        """Wait for all of the replica's ranks to ask, and then for the lighthouse."""
        failed = commit_failures > 0
        granted, members = self._channel.call(
            lambda serial: RankAttend(
                serial, group_rank, step, checkpoint_metadata, bool(shrink_only), failed
            ),
            timeout,
            "quorum",
        )
        result = results.place(
            members.cards, granted.decision, granted.replica_id, group_rank, init_sync
        )
        result.commit_failures = commit_failures
        return result

    def _checkpoint_metadata(self, rank: int, timeout: timedelta) -> str:
        """What `rank` passed to its latest `_quorum`."""
        return str(self._channel.call(lambda serial: GetMetadata(serial, rank), timeout, "answer"))

    def should_commit(
        self, group_rank: int, step: int, should_commit: bool, timeout: timedelta
    ) -> bool:
        """True if all of the replica's ranks vote for the same step."""
        return bool(
            self._channel.call(
                lambda serial: RankVote(serial, group_rank, step, bool(should_commit)),
                timeout,
                "verdict",
            )
        )
