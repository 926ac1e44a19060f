"""What the public clients return."""

import functools
import json
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ftrt.coord.custom.messages import Card, Decision, Members


@dataclass
class Timestamp:
    seconds: int
    nanos: int


@dataclass
class QuorumMember:
    replica_id: str
    address: str
    store_address: str
    step: int
    world_size: int
    shrink_only: bool
    data: dict[Hashable, object] | None = None


@dataclass
class Quorum:
    quorum_id: int
    """Changes whenever the members have to meet anew."""
    participants: list[QuorumMember]
    """Sorted by `replica_id`."""
    created: Timestamp

    def __getattr__(self, name: str) -> Any:
        # One that came from a lighthouse builds its participants when they are first read.
        if name != "participants" or "_source" not in vars(self):
            raise AttributeError(f"'Quorum' object has no attribute {name!r}")
        members, decision = self._source
        self.participants = [
            QuorumMember(
                card.replica_id,
                card.address,
                card.store_address,
                decision.other_steps.get(index, decision.step),
                card.world_size,
                card.shrink_only,
                json.loads(card.data) if card.data else None,
            )
            for index, card in enumerate(members.cards)
        ]
        return self.participants


@dataclass
class QuorumResult:
    """One rank's place in a quorum, and its part in any heal."""

    quorum_id: int = 0
    replica_rank: int = 0
    replica_world_size: int = 1
    recover_src_manager_address: str = ""
    recover_src_replica_rank: int | None = None
    recover_dst_replica_ranks: list[int] = field(default_factory=list)
    store_address: str = ""
    max_step: int = 0
    max_replica_rank: int | None = None
    max_world_size: int = 1
    heal: bool = False
    commit_failures: int = 0
    replica_ids: list[str] = field(default_factory=list)


class MemberList:
    def __init__(self, encoded: bytes) -> None:
        self._encoded = encoded

    @functools.cached_property
    def cards(self) -> list[Card]:
        return msgspec.msgpack.decode(self._encoded, type=list[Card])


_lists: weakref.WeakValueDictionary[str, MemberList] = weakref.WeakValueDictionary()


def member_list(members: Members) -> MemberList:
    """One copy for all the clients in this process."""
    return _lists.setdefault(members.token, MemberList(members.cards))


def quorum_of(members: MemberList, decision: Decision) -> Quorum:
    quorum = Quorum.__new__(Quorum)
    quorum.quorum_id = decision.quorum_id
    quorum.created = Timestamp(*divmod(decision.created_ns, 10**9))
    vars(quorum)["_source"] = members, decision
    return quorum


def place(
    cards: list[Card], decision: Decision, replica_id: str, group_rank: int, init_sync: bool
) -> QuorumResult:
    """Who heals from whom does not depend on the rank: a joiner's ranks all have one donor."""
    names = [card.replica_id for card in cards]
    own = names.index(replica_id)
    steps = [decision.other_steps.get(index, decision.step) for index in range(len(cards))]
    max_step = max(steps)
    newest = [index for index, step in enumerate(steps) if step == max_step]
    donors = newest[:1] if init_sync and max_step == 0 else newest
    joiners = sorted(set(range(len(cards))).difference(donors))
    donor_of = {joiner: donors[turn % len(donors)] for turn, joiner in enumerate(joiners)}
    donor = donor_of.get(own)
    return QuorumResult(
        quorum_id=decision.quorum_id,
        replica_rank=own,
        replica_world_size=len(cards),
        recover_src_manager_address="" if donor is None else cards[donor].address,
        recover_src_replica_rank=donor,
        recover_dst_replica_ranks=[joiner for joiner in joiners if donor_of[joiner] == own],
        store_address=cards[newest[group_rank % len(newest)]].store_address,
        max_step=max_step,
        max_replica_rank=newest.index(own) if steps[own] == max_step else None,
        max_world_size=len(newest),
        heal=donor is not None,
        replica_ids=names,
    )
