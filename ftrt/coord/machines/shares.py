"""The lighthouse's part in moving batches: mends, quotas, and steps that overlap a heal."""

from ftrt.coord.machines import dealing
from ftrt.coord.machines.job import Job
from ftrt.coord.machines.members import Member, first_few, listed
from ftrt.coord.messages import Allotment, Compute, Receive, SitOut
from ftrt.coord.version import Version

PERSISTENCE = 3
"""So many rounds in a row must call for other quotas, so that a hiccup does not."""


class Shares:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._uneven_rounds = 0
        self._overlap: tuple[Compute, Version, set[Member]] | None = None
        """While holders compute: a joiner's answer, their version, and who has yet to get it."""
        self._overlaps = 0
        self._served_live: set[Member] = set()
        """The joiners of that step."""
        self._tears = False

    def turn_away_void(self, holders: list[Member]) -> bool:
        """Whether the round must wait for some to drop batches that others have redone."""
        job = self._job
        if not any(member.ask.mends for member in holders):
            return False
        ordered = sorted(holders, key=lambda member: not job.in_quorum(member))
        void = [ordered[place] for place in dealing.void([m.ask.claim for m in ordered])]
        for member in void:
            job.answer(member, SitOut(member.ask.turn, "others have redone its batches"))
            job.awaited.add(member)
        return bool(void)

    def quotas(self, holders: list[Member], same_quorum: bool) -> tuple[int, ...]:
        current = self._job.quorum.roster.quotas if self._job.quorum and same_quorum else ()
        wanted = dealing.quotas([member.ask.claim for member in holders], current)
        self._uneven_rounds = self._uneven_rounds + 1 if wanted != current else 0
        if same_quorum and self._uneven_rounds < PERSISTENCE:
            return current
        self._uneven_rounds = 0
        if wanted != current:
            pairs = sorted(zip(wanted, holders, strict=False), key=lambda pair: pair[0])
            shares = first_few([f"{member.name} {quota}" for quota, member in pairs])
            self._job.record("quota", f"batches in a step: {shares or 'even again'}")
        return wanted

    def mend(self, holders: list[Member], step: int) -> list[Allotment] | None:
        job, overlap = self._job, self._overlap
        self._overlap, self._served_live = None, set()
        allotments = dealing.mend([member.ask.claim for member in holders])
        if allotments is None:
            return None
        count = sum(len(allotment.batches) for allotment in allotments)
        if suspects := [m for m, a in zip(holders, allotments, strict=True) if a.place is None]:
            doubt = f"bad gradients or samples in {listed(suspects)}: the others repeat its batches"
            job.record("blame", f"at step {step}, {doubt}", suspects[0].name, warning=True)
        elif count or overlap is None:
            job.record("mend", f"mending step {step}: {count} batches are dealt again")
        return allotments

    def tore(self, odd: Member) -> bool:
        """Whether an overlap explains why it has failed an audit. If so, there are no more."""
        self._tears |= (explained := odd in self._served_live)
        self._served_live.discard(odd)
        return explained

    def overlap(self) -> None:
        """Once only joiners are busy with a heal, the holders compute the step meanwhile."""
        job = self._job
        if self._overlap is not None:
            self._release_joiners(*self._overlap)
        if self._tears or not job.healing:
            return
        holders = sorted(job.incumbents - job.healing, key=lambda member: member.order)
        receiving = all(isinstance(member.answer, Receive) for member in job.healing)
        if not (receiving and holders and job.quorum and job.asking.issuperset(holders)):
            return
        version, claims = holders[0].version, [m.ask.claim for m in holders if m.ask.claim]
        if len(claims) < len(holders) or not (version and version.step):
            return
        if not all(
            member.ask.can_move and job.in_quorum(member) and member.version == version
            for member in holders
        ) or not all(claim.overlaps and claim.batches == claims[0].batches for claim in claims):
            return
        if job.heal_s is not None and job.heal_s < dealing.gain_s(claims, len(job.healing)):
            return  # waiting for the joiners costs less than doing without them
        self._overlaps += 1
        name = f"{job.incarnation}-overlap-{self._overlaps}"
        allotments = dealing.first_deal(claims, dealing.quotas(claims, ()))
        for member, allotment in zip(holders, allotments, strict=True):
            self._compute(member, name, allotment)
        job.quorum.intact, job.deadline = False, None
        seatless = Compute(0, name, Allotment((), None, len(holders)))
        self._overlap = seatless, version, set(job.healing)
        self._served_live = set(job.healing)
        job.record("overlap", f"computing step {version.step} while {listed(job.healing)} loads")

    def _release_joiners(self, seatless: Compute, version: Version, joiners: set[Member]) -> None:
        """One that has loaded runs its padding now, and not while the others wait for it."""
        job = self._job
        for member in sorted(joiners & job.asking, key=lambda member: member.order):
            joiners.discard(member)
            ask = member.ask
            able = ask.can_move and ask.version == version and ask.claim and ask.claim.overlaps
            if able and any(isinstance(other.answer, Compute) for other in job.awaited):
                self._compute(member, seatless.name, seatless.allotment)

    def _compute(self, member: Member, name: str, allotment: Allotment) -> None:
        heal = member.heal if member in self._job.incumbents else None
        self._job.answer(member, Compute(member.ask.turn, name, allotment))
        member.heal = heal  # a donor's death must still abort its joiners
        self._job.awaited.add(member)
