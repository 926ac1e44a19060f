"""What ranks, manager servers and the lighthouse say to each other.

A replica works in numbered *turns*: it asks, and gets one answer. A manager server merges its
ranks' messages and passes the answers down, so both hops share these types.
"""

from typing import Annotated, Literal

import msgspec

from ftrt.coord.version import Count, Version

MAX_REPLICAS = 16_384
MAX_RANKS = 16_384
MAX_NAME_LENGTH = 1024
MAX_CAUSE_LENGTH = 2000
MAX_PARTS = 256
MAX_PROBED = 32
MAX_MEANS = 16
MAX_RESULT_LENGTH = 30_000
MAX_BATCHES = 2**20

Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)]
Cause = Annotated[str, msgspec.Meta(max_length=MAX_CAUSE_LENGTH)]
Result = Annotated[str, msgspec.Meta(max_length=MAX_RESULT_LENGTH)]
Parts = Annotated[int, msgspec.Meta(ge=1, le=MAX_PARTS)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
Names = Annotated[tuple[Name, ...], msgspec.Meta(min_length=1, max_length=MAX_REPLICAS)]
BatchCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCHES)]
Batches = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_BATCHES)]
"""Places among the batches of one step."""
FaultKind = Literal["own", "export", "transfer", "timeout", "collective", "others"]
"""Of several faults, the kind listed first is reported. Only "own" is certainly the replica's
doing, and only "others" certainly is not."""
DrainCause = Literal["signal", "handler", "call", "operator"]
"""SIGTERM; SIGTERM that the script handles too; `manager.drain()`; `ftrt drain`."""
RemarkKind = Literal["stall", "timeout", "sick", "retired", "bad_batch", "outlier", "cold"]
ReportKind = Literal["step", "checkpoint", "resume"]
Need = Literal["nothing", "mend", "drop"]
"""What a share needs at its end."""


class Record(msgspec.Struct, frozen=True, array_like=True):
    """A part of a message."""


class Message(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """One frame on a control socket."""


class Roster(Record, frozen=True):
    """The replicas of a quorum, or of a heal (its donor first), in the order of their ranks."""

    id: Name
    """Random and never reused, so it also prefixes the rendezvous keys."""
    number: Count
    store_address: Name
    keys: Names
    names: Names
    senior: Count = 0
    """The place of the member that has been in the quorums longest. It writes the checkpoints."""
    quotas: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_REPLICAS)] = ()
    """Each member's batches in a full step, unless they are dealt evenly."""

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.names):
            raise ValueError("a roster needs one name for each key")
        if self.senior >= len(self.keys):
            raise ValueError("a roster's senior must be one of its members")
        if self.quotas and len(self.quotas) != len(self.keys):
            raise ValueError("a roster needs one quota for each key, or none")


class Fault(Record, frozen=True):
    kind: FaultKind
    cause: Cause

    @classmethod
    def of(cls, kind: FaultKind, cause: str) -> "Fault":
        return cls(kind, cause.encode(errors="replace").decode()[:MAX_CAUSE_LENGTH])


class Profile(Record, frozen=True):
    """The facts about a replica that stay fixed until it restarts."""

    key: Name
    """Random: a restarted replica has the same name and another key."""
    name: Name
    job: Name = ""
    layout: Name = ""
    """Replicas can train together only if this is equal."""
    store_address: Name = ""
    expected_replicas: Count = 0
    """How many replicas the launcher started; a job's first round waits for them."""
    patience_s: Seconds = 60.0
    """How long one of its heals may go without progress."""


class Claim(Record, frozen=True):
    """What a replica's loader says of the step that it asks for."""

    batches: BatchCount
    usual: BatchCount
    """The batches of a full step."""
    ranks: BatchCount = 1
    """How many batches the replica computes at a time."""
    batch_s: Seconds = 0.0
    """How long that takes; 0 until it is known."""
    overlaps: bool = False
    """It can compute the step with no group, and mend it afterwards."""
    held: Batches | None = None
    """In a mend: the batches whose gradients it has kept."""
    suspect: bool = False
    """Those gradients are not finite, or a batch could not be loaded."""


class Allotment(Record, frozen=True):
    """The batches that one replica has yet to compute, in a step that is or will be mended."""

    batches: Batches
    place: Count | None
    """Among the contributors. None for a suspect, and for a joiner while the others compute."""
    contributors: Count
    first: Count = 0
    """The first contributor's place in the roster."""
    retrial: bool = False
    """There are suspects, so if the result is bad again, the batches are to blame."""


# From a replica to the lighthouse.


class Hello(Message, frozen=True):
    """First on every connection. It reports the last quorum, which the lighthouse may not know."""

    profile: Profile
    roster: Roster | None = None
    attempt: Count = 0
    version: Version | None = None
    """The version that trained in that attempt."""
    intact: bool = False
    serial: Count = 0
    """Counts the replica's hellos, since an old connection's messages can arrive late."""


class Ask(Message, frozen=True):
    turn: Count
    version: Version | None
    """None while its state is unusable: its ranks disagree, or a heal in place broke off."""
    can_move: bool
    """The training thread waits between steps, so state may be exported or loaded."""
    intact: bool = False
    """Its last attempt committed, and its process group still works."""
    sure: bool = False
    """Safe to continue without the lighthouse: all who committed that attempt hold this version."""
    quorum_id: Name = ""
    attempt: Count = 0
    shrink_only: bool = False
    exported: bool = False
    """It has saved its state for joiners, after an `Export`."""
    metadata: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_RANKS)] = ()
    """Once exported: each rank's transport address."""
    fingerprint: Count | None = None
    """A hash of its parameters, at the steps that are audited."""
    heals: Count = 0
    healed_step: Count = 0
    fault: Fault | None = None
    """What went wrong in the turn before."""
    waited_s: Seconds = 0.0
    """How long that turn's failed collective waited."""
    passes: Count = 0
    """Between a rank and its manager server: how many steps it has run, dropped ones included."""
    claim: Claim | None = None
    resigned: bool = False
    """Its last attempt succeeded, but it did not commit. That must not abort the others."""
    sick: bool = False
    """It has computed wrongly, so its state counts only if no other replica holds that version."""

    @property
    def mends(self) -> bool:
        """If so, it goes on with the step that it has begun."""
        return self.claim is not None and self.claim.held is not None


class Withdraw(Message, frozen=True):
    turn: Count


class Fail(Message, frozen=True):
    """Sent at once, so that nobody waits for this replica in the quorum or heal."""

    roster_id: Name
    fault: Fault


class Heartbeat(Message, frozen=True):
    voted_attempt: Count = 0
    progress: Count = 0
    """Rises while a heal moves bytes."""
    blocked_s: Seconds = 0.0
    """For operators: how long it has been waiting in a collective, if it is."""
    waited_s: Seconds = 0.0
    """And all the time that it has waited for other replicas."""


class Leave(Message, frozen=True):
    clean: bool
    cause: Cause = ""
    version: Version | None = None
    quorum_id: Name = ""
    voted_attempt: Count = 0
    idle: bool = False
    """It has begun a step that no replica will train, so its leaving aborts nothing."""
    drain: bool = False
    """Training is not over. The answer is a `Handover`, and a second `Leave` follows that."""
    serial: Count | None = None
    """If it may come back: that of the `Hello` that this ends."""


# The answers to an Ask.


class Train(Message, frozen=True):
    turn: Count
    quorum_id: Name
    attempt: Count
    roster: Roster | None = None
    """Only when the quorum is new."""
    heal_next: bool = False
    """A replica is behind, so the next round must block to let state move."""
    unchecked: bool = False
    """Not every member has asked. The step commits only if a reduction shows them all alive."""
    allotment: Allotment | None = None
    """Only when some members hold part of the step already."""


class Compute(Message, frozen=True):
    """Begin the step with no group, while a joiner loads. A mend then brings everyone together."""

    turn: Count
    name: Name
    """The same for all who compute this step."""
    allotment: Allotment


class SitOut(Message, frozen=True):
    turn: Count
    reason: str
    passes: Count = 0
    """Set by the manager server: how many steps the furthest of its ranks has begun."""


class Export(Message, frozen=True):
    turn: Count


class Send(Message, frozen=True):
    turn: Count
    roster: Roster


class Receive(Message, frozen=True):
    turn: Count
    roster: Roster
    version: Version
    metadata: tuple[str, ...]
    in_place: bool
    failed_audit: bool = False


class Resume(Message, frozen=True):
    """The last holder has left a checkpoint, which this replica may have been too early to see."""

    turn: Count


Answer = Train | Compute | SitOut | Export | Send | Receive | Resume


# Notices, which can come at any time.


class Abort(Message, frozen=True):
    roster_id: Name
    cause: str


class Waiting(Message, frozen=True):
    reason: str
    starved: bool
    """The wait cannot end by itself (too few replicas, say), so the quorum timeout applies."""


class Blame(Message, frozen=True):
    """Failures keep pointing at this replica, so it must count them as its own errors."""

    cause: str


class Released(Message, frozen=True):
    """A replica that is leaving is no longer needed."""


class Finished(Message, frozen=True):
    job: Name


class Refusal(Message, frozen=True):
    reason: str


class Die(Message, frozen=True):
    """An operator killed this replica."""


class Drain(Message, frozen=True):
    """Leave between two steps. A rank sends it too, and the manager server tells all ranks."""

    cause: DrainCause


class Handover(Message, frozen=True):
    save: bool
    """No other replica is sure to hold the state of the one that drains."""


Notice = Abort | Waiting | Blame | Released | Finished | Refusal | Die | Drain | Handover


# Finding out who can reach whom: between the lighthouse and rank 0's driver.


class Probe(Message, frozen=True):
    serial: Count
    addresses: Annotated[tuple[Name, ...], msgspec.Meta(max_length=MAX_PROBED)]


class Probed(Message, frozen=True):
    serial: Count
    unreachable: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_PROBED)]
    """Places in the probe's addresses."""


# For operators: from any rank, through its manager server, into the lighthouse's events.


class Remark(Message, frozen=True):
    kind: RemarkKind
    text: Cause


class Report(Message, frozen=True):
    """It changes no decision, has no answer, and may be lost."""

    of: ReportKind
    """The commit that led to `step`, or a checkpoint of it that was written or loaded."""
    step: Count
    samples: Count = 0
    means: Annotated[tuple[tuple[Name, float], ...], msgspec.Meta(max_length=MAX_MEANS)] = ()
    age_s: Seconds = 0.0
    failure: Cause = ""
    """If the checkpoint was not written: why."""


# Work between steps: from rank 0, through its manager server, to the lighthouse and back.


class Task(Record, frozen=True):
    topic: Count
    """The same in the replicas that are at the same place in their script."""
    text: Cause
    step: Count
    parts: Parts
    exclusive: bool
    """It has side effects, so only the job's latest state does it, and one replica at a time."""


class Interlude(Message, frozen=True):
    serial: Count
    task: Task
    results: Annotated[tuple[tuple[Count, Result], ...], msgspec.Meta(max_length=MAX_PARTS)]
    """Each part that this replica has done, with its result."""
    taken: Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_PARTS)]
    """The parts that it is doing now."""
    error: Cause | None
    """It has failed, and only waits for the others' results."""


class Quit(Message, frozen=True):
    serial: Count


class Deal(Message, frozen=True):
    serial: Count
    parts: tuple[Count, ...]


class Outcome(Message, frozen=True):
    serial: Count
    results: tuple[str, ...]
    error: str | None = None


# Between a rank and its manager server only.


class Join(Message, frozen=True):
    rank: Count
    world_size: Count
    replica_key: Name
    rank_key: Name
    serial: Count = 0
    """Counts the rank's connections."""


class Vote(Message, frozen=True):
    """On a step, or on loading the state that a heal has received."""

    turn: Count
    fault: Fault | None


class Review(Message, frozen=True):
    """At the end of a share. The manager server sends back the sum of all ranks' reviews."""

    turn: Count
    need: Need
    kept: bool = False
    """It still has its own gradients. A mend needs those of every rank."""
    suspect: bool = False


class CanLeave(Message, frozen=True):
    point: Count
    withdrawn: Count = 0
    """The last turn whose answer the rank has stopped waiting for since its first offer."""


class LeaveAt(Message, frozen=True):
    point: Count
    withdrawn: Count = 0
    """It allows for the turns that were withdrawn up to this one."""


class Farewell(Message, frozen=True):
    """A rank has read all its messages up to its replica's end, so rank 0 may close."""


class Verdict(Message, frozen=True):
    turn: Count
    fault: Fault | None
    """None commits."""


# First from a server on every connection, and from operators to the lighthouse.


class Greeting(Message, frozen=True):
    heartbeat_timeout_s: Seconds
    server: Name = ""
    """Random, so that replicas can tell one server from another under any of its addresses."""


class GetStatus(Message, frozen=True):
    curves: bool = False


class Kill(Message, frozen=True):
    replica_id: str
    process: str = ""
    """From the status. If it is given, a later process of that name is left alone."""


class Dismiss(Message, frozen=True):
    """`ftrt drain`."""

    replica_id: str
    process: str = ""


class GiveUp(Message, frozen=True):
    """A launcher's job has failed. Only it sees how the scripts exit."""

    cause: Cause


_PassedOn = Ask | Withdraw | Fail | Heartbeat | Leave | Interlude | Quit | Remark | Report
FromReplica = _PassedOn | Hello | Probed
ToReplica = Answer | Notice | Deal | Outcome | Probe
FromRank = _PassedOn | Join | Vote | Review | Drain | CanLeave
ToRank = ToReplica | Verdict | Review | LeaveAt
