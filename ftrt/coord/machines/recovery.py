"""The rules that say whose state is right, and who heals from whom. Pure functions."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from ftrt.coord.machines.members import Member, TrainingQuorum
from ftrt.coord.version import Version

_NO_PROGRESS = Version(0, 0)

KEEPS_DIVERGING = (
    "again, straight after a heal. Something that changes the parameters is unregistered state "
    "(a scheduler, scaler or optimizer?), is saved from a stale copy, or is not the same in every "
    "replica: register it with state= or register_state_dict_fn. If the replicas are meant to "
    "differ, set FTRT_AUDIT_EVERY=0"
)


def _version(member: Member) -> Version:
    return member.version or _NO_PROGRESS


def overrules(real: Version | None, other: Version | None, here: int) -> bool:
    """Whether `other` began from scratch under this lighthouse, `here`, while `real` was away.

    `real` needs two steps to win: only part of a quorum may have committed its first.
    """
    if real is None or other is None:
        return False
    return other.origin == here and real.origin not in (0, here) and real.step > 1


def best_holders(members: Sequence[Member], here: int, trained: Mapping[int, int]) -> list[Member]:
    """Who holds the winning version: highest step, most holders, later quorum, lowest name.

    Newcomers that started from scratch here lose to a job that was already running, and so do
    their checkpoints, which are known by `trained`: the hash at each of the newcomers' steps.
    """
    holders: dict[Hashable, list[Member]] = defaultdict(list)
    for member in members:
        if version := member.version:
            holders[version.identity].append(member)
    if len(holders) <= 1:
        return next(iter(holders.values()), [])
    furthest = {v.origin: v for v in sorted(map(_version, members), key=lambda v: v.step)}
    newcomers_lose = any(overrules(v, furthest.get(here), here) for v in furthest.values())

    def began_here(version: Version) -> bool:
        return version.origin == here or trained.get(version.step) == version.history

    return min(
        holders.values(),
        key=lambda group: (
            newcomers_lose and any(began_here(_version(member)) for member in group),
            -_version(group[0]).step,
            -len(group),
            -max(_version(member).quorum_number for member in group),
            min(member.order for member in group),
        ),
    )


def odd_ones(holders: Sequence[Member], clean_step: int) -> list[Member]:
    """The holders whose fingerprint loses the audit. `clean_step` is the last clean audit's."""
    camps: dict[int, list[Member]] = defaultdict(list)
    for member in holders:
        if member.ask.fingerprint is not None:
            camps[member.ask.fingerprint].append(member)
    if len(camps) <= 1:
        return []

    def standing(camp: list[Member]) -> tuple[bool, int, int, int, tuple[str, str]]:
        # A verdict stands, even if those who gave it die before the losers are healed.
        has_lost = any(m.outvoted == (_version(m).step, m.ask.fingerprint) for m in camp)
        healed = [member.ask.healed_step for member in camp]
        votes = sum(step == 0 or step < clean_step for step in healed)
        return has_lost, -votes, min(healed), -len(camp), min(member.order for member in camp)

    right = min(camps.values(), key=standing)
    return [member for camp in camps.values() if camp is not right for member in camp]


def spread(joiners: Sequence[Member], able: Sequence[Member]) -> dict[Member, list[Member]]:
    """Share the joiners out over the donors that have failed least."""
    fewest = min(member.donor_failures for member in able)
    donors = sorted(
        (member for member in able if member.donor_failures == fewest),
        key=lambda member: (not member.ask.exported, member.order),
    )[: len(joiners)]
    ordered = sorted(joiners, key=lambda member: member.order)
    return {donor: ordered[index :: len(donors)] for index, donor in enumerate(donors)}


def may_heal_in_place(joiner: Member, holders: Sequence[Member]) -> bool:
    """Safe if the joiner has no progress to lose, or a second replica holds the state."""
    return _version(joiner).step == 0 or len(holders) > 1


def culprit(quorum: TrainingQuorum, members: Sequence[Member]) -> Member | None:
    """The likely cause of a failed attempt in which no member died or reported its own error."""
    if quorum.first_failure is None or len(members) < len(quorum.keys):
        return None
    if any(member.ask.fault and member.ask.fault.kind == "own" for member in members):
        return None
    reporter, fault = quorum.first_failure
    if fault.kind == "collective":
        return next(member for member in members if member.key == reporter)
    if fault.kind != "timeout":
        return None
    # The others waited for whoever came last. If all waited alike, suspect the newest of those
    # that were in every failed attempt, so that each is left out in turn.
    longest = max(member.ask.waited_s for member in members)
    return max(
        members,
        key=lambda member: (
            member.ask.waited_s < longest / 2,
            member.failed_attempts,
            member.ask.healed_step,
            member.strikes,
            member.order,
        ),
    )
