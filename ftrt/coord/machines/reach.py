"""Which hosts can reach each other, and who stays in the job when some cannot.

A failed collective or heal does not say whose links are down, since both sides wait alike. So the
lighthouse has the replicas try each other, and leaves out those that the rest cannot reach.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from ftrt.coord.machines.job import Job
from ftrt.coord.machines.members import Member, listed
from ftrt.coord.messages import MAX_PROBED, Probe, Probed, Waiting

REMEMBERED_S = 600.0
"""A cut outlasts the replicas on its hosts, so that one that restarts there costs no timeout."""


class Reach:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._cuts: dict[tuple[str, str], float] = {}
        """When the first host last failed to reach the second."""
        self._serial = 0
        self._probes: dict[str, tuple[int, list[str], float]] = {}
        """For each host, its latest probe: the serial, the hosts to try, and when it was sent."""
        self._awaited: set[Member] = set()
        self._survey_ends = 0.0
        self._left_out: dict[Member, Waiting] = {}

    def surveying(self) -> bool:
        """After a failure that a cut could explain, the round waits until the hosts have tried."""
        job = self._job
        if job.links_in_doubt:
            job.links_in_doubt = False
            hosts = _one_per_host(job.asking)
            self._awaited = set(hosts.values()) if len(hosts) > 1 else set()
            self._survey_ends = job.now + 2 * job.settings.heartbeat_timeout_s
            members = list(hosts.values())
            for place, member in enumerate(members if self._awaited else ()):
                self._probe(member, _sample(members, place))
        if self._awaited:
            self._awaited = self._awaited & job.asking if job.now < self._survey_ends else set()
        return bool(self._awaited)

    def heard(self, member: Member, probed: Probed) -> None:
        job, source = self._job, member.host
        serial, targets, _ = self._probes.get(source, (None, [], 0.0))
        if probed.serial != serial:
            return
        self._awaited.discard(member)
        for place, target in enumerate(targets):
            if place not in probed.unreachable:
                self._cuts.pop((source, target), None)
                continue
            if (source, target) not in self._cuts:
                for other in job.members.values():  # the cut explains their failures
                    other.strikes, other.benched_until = 0, 0.0
            self._cuts[source, target] = job.now

    def together(self, members: list[Member]) -> list[Member]:
        """Those of `members` that stay, in the same order."""
        if not self._cuts:
            return members
        apart = self._apart()
        counts = Counter(member.host for member in members)
        lost = {host: sum(counts[other] for other in apart[host]) for host in counts}
        holders = self._holders(members)

        def standing(member: Member) -> tuple[bool, int, int, tuple[str, str]]:
            step = member.version.step if member.version else -1
            return member not in holders, lost[member.host], -step, member.order

        barred: set[str] = set()
        for member in sorted(members, key=standing):
            if member.host not in barred:
                barred |= apart[member.host]
        return [member for member in members if member.host not in barred]

    def waiting_of(self, member: Member) -> Waiting | None:
        return self._left_out.get(member)

    def tick(self) -> None:
        """Try the broken links again, and tell operators who is out."""
        job = self._job
        if self._awaited or not (self._cuts or self._probes or self._left_out):
            return
        self._cuts = {cut: at for cut, at in self._cuts.items() if job.now - at < REMEMBERED_S}
        present = [member for member in job.members.values() if member.peer is not None]
        hosts = _one_per_host(present)
        since = job.now - 1.5 * job.settings.heartbeat_timeout_s
        self._probes = {host: probe for host, probe in self._probes.items() if probe[2] > since}
        broken: dict[str, list[Member]] = defaultdict(list)
        for source, target in self._cuts:
            if source in hosts and target in hosts and source not in self._probes:
                broken[source].append(hosts[target])
        for source, targets in broken.items():
            self._probe(hosts[source], targets[:MAX_PROBED])
        self._report(present)

    def _probe(self, member: Member, targets: list[Member]) -> None:
        job = self._job
        self._serial += 1
        self._probes[member.host] = self._serial, [target.host for target in targets], job.now
        job.send(member, Probe(self._serial, tuple(t.profile.store_address for t in targets)))

    def _apart(self) -> dict[str, set[str]]:
        apart: dict[str, set[str]] = defaultdict(set)
        for source, target in self._cuts:
            apart[source].add(target)
            apart[target].add(source)
        return apart

    def _holders(self, members: list[Member]) -> set[Member]:
        """One of these must stay. A lead of one step may be a step that only some committed."""
        job = self._job
        seated = [member for member in members if member in job.incumbents] or members
        best = [m.version.step for m in job.best_holders(seated) if m.version]
        return {m for m in seated if m.version and 0 <= best[0] - m.version.step <= 1}

    def _report(self, present: list[Member]) -> None:
        job, before, apart = self._job, self._left_out, self._apart()
        staying = self.together(present)
        self._left_out = {}
        for member in sorted(set(present).difference(staying), key=lambda member: member.order):
            if (waiting := before.get(member)) is None:
                others = listed(other for other in staying if other.host in apart[member.host])
                waiting = Waiting(f"a link from {member.host} to {others}", True)
                text = f"{member.name} on {member.host} is cut off from {others}, so it is left out"
                job.record("partition", text, member.name, warning=True)
            self._left_out[member] = waiting
        for member in staying:
            if member in before:
                job.record("partition", f"{member.name} is no longer left out", member.name)


def _one_per_host(members: Iterable[Member]) -> dict[str, Member]:
    ordered = sorted(members, key=lambda member: member.order)
    return {member.host: member for member in ordered if member.host}


def _sample(members: list[Member], place: int) -> list[Member]:
    """All the others, or in a large job some at even distances."""
    others = members[place + 1 :] + members[:place]
    return others[:: -(-len(others) // MAX_PROBED)]
