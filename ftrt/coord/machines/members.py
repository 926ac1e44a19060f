"""What the lighthouse remembers of each replica, and of the last quorum."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ftrt.coord.messages import (
    Answer,
    Ask,
    Deal,
    Fault,
    Heartbeat,
    Outcome,
    Profile,
    Roster,
    Waiting,
)
from ftrt.coord.version import Version

Peer = bytes
"""One connection. A replica that reconnects is a new peer."""


@dataclass(eq=False)
class Member:
    profile: Profile
    peer: Peer | None
    """None while absent: known from a quorum, but not connected to this lighthouse."""
    heard_at: float
    serial: int = 0
    """The number of its latest `Hello`."""
    ask: Ask = field(default_factory=lambda: Ask(turn=0, version=None, can_move=False))
    """Its latest ask, answered or not."""
    asked_at: float = 0.0
    answer: Answer | None = None
    """The answer to `ask`, kept in case it is lost with a connection."""
    told: Waiting | None = None
    """The last reason for waiting that it was sent."""
    heal: Roster | None = None
    """The heal in which it is donor or joiner, until its next answer."""
    receiving_since: float = 0.0
    progress: int = 0
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    heartbeat_at: float = 0.0
    strikes: int = 0
    """How many failures in a row were counted against it."""
    failed_attempts: int = 0
    """How many attempts in a row have failed with it in the quorum, and every member alive."""
    struck_for: Roster | None = None
    """The last failed heal counted against it. Donor and joiner both report one: count it once."""
    benched_until: float = 0.0
    """After repeated failures, rounds leave it out until this time."""
    donor_failures: int = 0
    resumed_for: int = 0
    """The saved step for which it was last told to look at its checkpoints again."""
    in_quorums_since: int = 0
    """The number of the first of the unbroken series of quorums that it has been in."""
    outvoted: tuple[int, int | None] | None = None
    """The step and the fingerprint with which it last lost an audit."""
    odd_at_heals: int | None = None
    """How many heals it had had when it failed an audit. None once it passes one."""
    reports: int = 0
    """The serial number of its latest report from an interlude."""
    reply: Deal | Outcome | None = None
    """The reply to that, kept in case it is lost with a connection."""

    def __post_init__(self) -> None:
        parts = re.split(r"([0-9]+)", self.profile.name)
        padded = "".join(part.zfill(20) if index % 2 else part for index, part in enumerate(parts))
        self.order = padded, self.profile.key
        """Sorts replica_2 before replica_10."""

    @property
    def host(self) -> str:
        return self.profile.store_address.rpartition(":")[0]

    @property
    def key(self) -> str:
        return self.profile.key

    @property
    def name(self) -> str:
        return self.profile.name

    @property
    def version(self) -> Version | None:
        return self.ask.version


@dataclass
class TrainingQuorum:
    roster: Roster
    attempt: int
    """The latest attempt that any member is known to have begun."""
    intact: bool = True
    """It can train another attempt."""
    aborted: bool = False
    reported: bool = False
    """This lighthouse did not form it, and learned of it from a member's `Hello`."""
    first_failure: tuple[str, Fault] | None = None

    def __post_init__(self) -> None:
        self.keys = frozenset(self.roster.keys)


def listed(members: Iterable[Member]) -> str:
    return first_few([member.name for member in sorted(members, key=lambda member: member.order)])


def first_few(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
