"""Merges the asks and faults of a replica's ranks. Pure functions."""

from collections.abc import Iterable
from typing import get_args

from msgspec.structs import replace

from ftrt.coord.messages import (
    Answer,
    Ask,
    Claim,
    Fault,
    FaultKind,
    Heartbeat,
    Need,
    Receive,
    Review,
    Send,
    Train,
)
from ftrt.coord.version import digest

WITHDRAWN = "stopped waiting"
"""Ends the reason that a replica's ranks get when one of them has withdrawn its request."""


def most_telling(faults: Iterable[Fault | None]) -> Fault | None:
    kinds = get_args(FaultKind)
    return min(filter(None, faults), key=lambda fault: kinds.index(fault.kind), default=None)


def merge(asks: list[Ask]) -> Ask:
    """One ask for all ranks. If they hold different versions, the replica is invalid."""
    first = asks[0]
    if len(asks) == 1:
        return first
    agree = all(
        a.version and first.version and a.version.identity == first.version.identity for a in asks
    )
    fingerprints = [ask.fingerprint for ask in asks]
    exported = all(ask.exported for ask in asks)
    return Ask(
        turn=first.turn,
        version=first.version if agree else None,
        can_move=all(ask.can_move for ask in asks),
        intact=agree and all(ask.intact for ask in asks),
        sure=all(ask.sure for ask in asks),
        shrink_only=any(ask.shrink_only for ask in asks),
        exported=exported,
        metadata=tuple(own for ask in asks for own in ask.metadata[:1]) if exported else (),
        fingerprint=None if None in fingerprints else digest(*fingerprints),
        heals=max(ask.heals for ask in asks),
        healed_step=max(ask.healed_step for ask in asks),
        fault=most_telling(ask.fault for ask in asks),
        waited_s=max(ask.waited_s for ask in asks),
        claim=_merge_claims([ask.claim for ask in asks]),
        sick=any(ask.sick for ask in asks),
        resigned=all(ask.resigned for ask in asks),
    )


def _merge_claims(claims: list[Claim | None]) -> Claim | None:
    known = [claim for claim in claims if claim is not None]
    if len(known) < len(claims):
        return None
    slowest_s = max(claim.batch_s for claim in known)
    return replace(known[0], batch_s=slowest_s, overlaps=all(claim.overlaps for claim in known))


def merge_heartbeats(voted_attempt: int, heartbeats: Iterable[Heartbeat]) -> Heartbeat:
    """A replica waits for the others if any of its ranks does."""
    progress, blocked_s, waited_s = 0, 0.0, 0.0
    for own in heartbeats:
        progress += own.progress
        blocked_s, waited_s = max(blocked_s, own.blocked_s), max(waited_s, own.waited_s)
    return Heartbeat(voted_attempt, progress, blocked_s, waited_s)


def sum_up(reviews: list[Review], failed: bool) -> Review:
    """`failed`: the manager server knows of a fault, which some ranks may not have heard of."""
    need: Need = "mend" if failed or any(r.need == "mend" for r in reviews) else "nothing"
    kept = all(review.kept for review in reviews)
    if any(review.need == "drop" for review in reviews) or (need == "mend" and not kept):
        need = "drop"
    return Review(reviews[0].turn, need, kept, any(review.suspect for review in reviews))


def roster_id_of(answer: Answer | None) -> str | None:
    if isinstance(answer, Train):
        return answer.quorum_id
    return answer.roster.id if isinstance(answer, Send | Receive) else None
