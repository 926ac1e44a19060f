"""Who computes which of a step's batches. Pure functions."""

import heapq
import statistics
from collections.abc import Sequence

from msgspec.structs import replace

from ftrt.coord.messages import Allotment, Claim

SAVING = 0.1
LEAST_SAVING_S = 0.025
"""New quotas restart prefetching and rebuild the group, so they must save both of these."""


def quotas(claims: Sequence[Claim | None], current: tuple[int, ...]) -> tuple[int, ...]:
    """How many batches of a full step each replica should take. Empty stands for an even deal."""
    known = [claim for claim in claims if claim is not None]
    if len(known) < max(len(claims), 2) or len({claim.usual for claim in known}) > 1:
        return current
    count, costs = known[0].usual, _costs(known)
    if sum(current) != count:
        current = ()
    least = [claim.ranks for claim in known]
    even = _even(count, len(known))
    now_s = _duration(known, costs, current or even)
    enough_s = min(now_s * (1 - SAVING), now_s - LEAST_SAVING_S)
    ideal_s = count / sum(claim.ranks / cost for claim, cost in zip(known, costs, strict=True))
    if ideal_s > enough_s or sum(least) > count:
        return current
    extra = _deal(known, costs, count - sum(least), head_start=1)
    best = tuple(map(sum, zip(least, extra, strict=True)))
    if (best_s := _duration(known, costs, best)) > enough_s:
        return current
    return () if _duration(known, costs, even) * (1 - SAVING / 2) <= best_s else best


def first_deal(claims: Sequence[Claim], quotas: tuple[int, ...]) -> list[Allotment]:
    """A whole step, dealt as the loader would deal it."""
    count, size = claims[0].batches, len(claims)
    return [
        Allotment(tuple(batches_of(place, size, count, quotas)), place, size)
        for place in range(size)
    ]


def gain_s(claims: Sequence[Claim], joiners: int) -> float:
    """How much sooner the step would end if so many more replicas took part in it."""
    count, more = claims[0].batches, [*claims, *[replace(claims[0], batch_s=0.0)] * joiners]
    before, after = (_duration(c, _costs(c), _even(count, len(c))) for c in (claims, more))
    return before - after


def batches_of(place: int, size: int, count: int, quotas: tuple[int, ...]) -> range:
    """Quotas hold for full steps. The others go round the replicas."""
    if sum(quotas) != count:
        return range(place, count, size)
    first = sum(quotas[:place])
    return range(first, first + quotas[place])


def void(claims: Sequence[Claim | None]) -> list[int]:
    """The places of those who hold a batch that an earlier one holds, or another step's."""
    menders = _menders(claims)
    sound_here = len(_suspects(claims)) < len(claims)
    held: set[int] = set()
    found = []
    for place, claim in menders.items():
        own = set() if claim.suspect and sound_here else set(claim.held or ())
        if claim.batches != next(iter(menders.values())).batches or not held.isdisjoint(own):
            found.append(place)
        else:
            held |= own
    return found


def mend(claims: Sequence[Claim | None]) -> list[Allotment] | None:
    """Deal out what nobody holds. None if nobody holds anything. No claim may be void."""
    if not (menders := _menders(claims)):
        return None
    suspects = _suspects(claims)
    sound = [place for place in range(len(claims)) if place not in suspects]
    sound = sound or list(suspects)  # nobody else could repeat their batches
    held = {batch for place in sound if place in menders for batch in menders[place].held or ()}
    model = next(iter(menders.values()))
    missing = [batch for batch in range(model.batches) if batch not in held]
    takers = [claims[place] or model for place in sound]
    counts = _deal(takers, _costs(takers), len(missing), head_start=0)
    retrial, idle = bool(suspects), Allotment((), None, len(sound), sound[0], True)
    allotments, first = [idle] * len(claims), 0
    for seat, (place, count) in enumerate(zip(sound, counts, strict=True)):
        batches, first = tuple(missing[first : first + count]), first + count
        allotments[place] = Allotment(batches, seat, len(sound), sound[0], retrial)
    return allotments


def _menders(claims: Sequence[Claim | None]) -> dict[int, Claim]:
    return {place: c for place, c in enumerate(claims) if c is not None and c.held is not None}


def _suspects(claims: Sequence[Claim | None]) -> dict[int, Claim]:
    return {place: claim for place, claim in _menders(claims).items() if claim.suspect}


def _even(count: int, size: int) -> tuple[int, ...]:
    return tuple(len(range(place, count, size)) for place in range(size))


def _costs(claims: Sequence[Claim]) -> list[float]:
    """One that has not been timed yet is taken to be ordinary."""
    timed = [claim.batch_s for claim in claims if claim.batch_s]
    ordinary = statistics.median(timed) if timed else 1e-9
    return [max(claim.batch_s or ordinary, 1e-9) for claim in claims]


def _duration(claims: Sequence[Claim], costs: list[float], counts: Sequence[int]) -> float:
    triples = zip(claims, costs, counts, strict=True)
    return max(-(-count // claim.ranks) * cost for claim, cost, count in triples)


def _deal(claims: Sequence[Claim], costs: list[float], count: int, head_start: int) -> list[int]:
    """Each next batch for all of a replica's ranks goes to whoever would finish it first."""
    counts = [0] * len(claims)
    finishes = [((head_start + 1) * cost, place) for place, cost in enumerate(costs)]
    heapq.heapify(finishes)
    while count > 0:
        finish_s, place = finishes[0]
        heapq.heapreplace(finishes, (finish_s + costs[place], place))
        counts[place] += min(claims[place].ranks, count)
        count -= claims[place].ranks
    return counts
