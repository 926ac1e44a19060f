"""What the lighthouse tells operators about its job. Times of day are Unix times."""

import re
from typing import Literal

import msgspec

from ftrt.coord.messages import Message

STATES = ("training", "lagging", "healing", "donating", "waiting", "absent", "down", "left")

Health = Literal[
    "waiting",
    "starting",
    "training",
    "slowed",
    "short-handed",
    "unsaved",
    "healing",
    "paused",
    "dropping",
    "stalled",
    "starved",
    "down",
    "stopped",
    "finishing",
    "finished",
    "failed",
]


def launch_of(job: str) -> str:
    """A job's name without the number that a launcher adds after losing all replicas."""
    return re.sub(r"\+\d+$", "", job)


class ReplicaStatus(msgspec.Struct):
    replica_id: str
    step: int
    state: str
    job: str
    up_to_date: bool
    last_heartbeat_s: float
    can_kill: bool = True
    data: str = ""
    """The start of what a `LighthouseClient` passed, as JSON text."""
    timeline: list[tuple[float, str]] = []
    """When its latest states began."""
    seconds: dict[str, float] = {}
    """The time that it has spent in each state."""
    process: str = ""
    """Tells this process from those that had its name before, or will have."""
    ended: bool = False
    """An operator's order has been seen to end that process."""
    can_drain: bool = False
    note: str = ""
    """What its state leaves out, such as an operator's order."""
    batch_s: float | None = None
    quota: int | None = None
    """Its batches in a full step."""
    waiting_share: float | None = None
    """The part of its recent time in which it waited for the other replicas."""
    lagging_s: float = 0.0
    """How long the others have waited for it, or have trained without it."""


class EventStatus(msgspec.Struct):
    time: float
    kind: str
    text: str
    replica_id: str
    warning: bool


class Setback(msgspec.Struct, eq=False):
    """Something that cost the job time."""

    time: float
    cause: str
    text: str
    replica_id: str
    step: int
    lost_s: float = 0.0
    short_handed_s: float = 0.0
    """The missing replica's part of the time in which the others trained without it."""
    dropped_steps: int = 0
    mended_steps: int = 0
    undone_steps: int = 0
    ongoing: bool = False


class CheckpointStatus(msgspec.Struct):
    step: int
    time: float | None
    """None if the job resumed from it, and so did not see it written."""


class Status(msgspec.Struct):
    replicas: list[ReplicaStatus]
    step: int
    waiting_for: str
    finished_jobs: list[str]
    events: list[EventStatus]
    gone: list[ReplicaStatus] = []
    """Those that are down or have left, and have not come back."""
    time: float = 0.0
    started: float = 0.0
    quorum_id: int = 0
    min_replicas: int = 1
    heartbeat_timeout_s: float = 0.0
    waited_s: float = 0.0
    """How long the oldest unanswered request has waited."""
    steps_per_second: float = 0.0
    committed_share: float | None = None
    committed_s: float = 0.0
    """Time in the committed steps that still stand."""
    lost_s: float = 0.0
    """All other time since the first step began."""
    progress: list[tuple[float, int]] = []
    """How many steps this lighthouse had seen committed at each time. Older points are sparser."""
    event_counts: dict[str, int] = {}
    health: Health = "waiting"
    summary: str = ""
    """The reason for `health`, in a sentence."""
    samples_per_second: float | None = None
    means: dict[str, float] = {}
    """What `share.record` was given in the step that led to `means_step`."""
    means_step: int | None = None
    checkpoint: CheckpointStatus | None = None
    checkpoint_failure: str = ""
    """Why a later one than that was not written."""
    setbacks: list[Setback] = []
    unlisted_setbacks: int = 0
    """Old and cheap ones, which remain only in the totals."""
    cost_by_cause: dict[str, float] = {}
    """Lost and short-handed time."""
    fault_cost_s: float = 0.0
    """Their sum over all causes but "pause"."""
    short_handed_s: float = 0.0
    undone_s: float = 0.0
    """The part of `lost_s` that went into steps from which the job later fell back."""
    dropped_steps: int = 0
    mended_steps: int = 0
    undone_steps: int = 0
    samples: list[tuple[float, float]] = []
    """As `progress`. This and `curves` are sent only on request."""
    curves: dict[str, list[tuple[float, int, float]]] = {}
    """For each recorded name: times, steps and means."""


class StatusReply(Message, frozen=True):
    status: Status


class PassedOn(Message, frozen=True):
    """An operator's order is on its way to the replica."""

    process: str = ""
    ended: bool = False
    """In reply to a repeat of the order: the process is known to have ended."""
