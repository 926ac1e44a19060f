"""All that the wrappers know of the step: they send events to a `Runtime`, and take part in it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from enum import IntEnum, auto
from typing import NoReturn

import torch
from torch import Tensor

from ftrt.coord.machines.dealing import batches_of
from ftrt.coord.messages import MAX_BATCHES, MAX_PARTS, MAX_RESULT_LENGTH, Claim, RemarkKind
from ftrt.errors import ConfigError
from ftrt.telemetry import Telemetry
from ftrt.train.core.attempt import Attempt
from ftrt.train.core.audit import fingerprint
from ftrt.train.core.batch import MAX_RECORDS, TALLY_SIZE, Batch, Number, Tally, Totals, times
from ftrt.train.core.interlude import Merge, Work
from ftrt.train.core.machine import Event
from ftrt.train.core.ranks import Ranks
from ftrt.train.core.registry import Registry, optimizer_layout
from ftrt.train.core.settings import Settings, place_in_replica
from ftrt.train.core.stopwatch import Stopwatch

__all__ = [
    "MAX_BATCHES",
    "MAX_PARTS",
    "MAX_RECORDS",
    "MAX_RESULT_LENGTH",
    "TALLY_SIZE",
    "Attempt",
    "Batch",
    "Claim",
    "Event",
    "Gradients",
    "Number",
    "Participant",
    "Runtime",
    "Stage",
    "Stopwatch",
    "Tally",
    "Totals",
    "batches_of",
    "fingerprint",
    "optimizer_layout",
    "place_in_replica",
    "runtime_of",
    "times",
]


class Stage(IntEnum):
    """The order in which participants are called."""

    DATA = auto()
    GRADIENTS = auto()
    UPDATE = auto()
    CHECKPOINT = auto()


class Participant:
    """Called on the training thread, at the same points in every rank."""

    stage = Stage.UPDATE
    trains_apart = False
    """Its replicas' parameters are meant to differ, so only its own `audited` counts."""
    checked: Collection[Event] = frozenset(Event)
    """The events that `check` is called for."""

    def check(self, event: Event) -> None:
        """Before the event takes effect. Raise if the result would be wrong."""

    def at_start(self) -> None:
        """Once, before the first boundary, or when the script first asks for the step number."""

    def at_resume(self) -> None:
        """At a boundary: the last holder has drained, and may have saved since `at_start`."""

    def at_boundary(self) -> None:
        """The state is whole, and may be exported or replaced."""

    def after_load(self) -> None:
        """A heal or a checkpoint has replaced the state."""

    def discard(self) -> None:
        """Undo what the latest attempt changed: it was dropped, or its share starts over."""

    def at_drain(self, saves: bool) -> None:
        """This replica has drained. `saves`: it may have been the last to hold the state."""

    def at_halt(self) -> None:
        """Between steps, in every replica: the job cannot go on, though its state is whole."""

    def at_timeout(self) -> None:
        """Between steps: the quorum timeout is about to be raised. The job may go on elsewhere."""

    def at_exit(self) -> None:
        """The script has ended cleanly, and the replica is about to leave."""

    def close(self) -> None:
        """The replica has left."""

    def audited(self) -> Iterable[Tensor]:
        """What must be the same in every replica at a boundary."""
        return ()

    def updated(self) -> Iterable[Tensor]:
        """What only an update writes, so that a joiner may read it while the step is computed."""
        return self.audited()


class Gradients(Participant, ABC):
    """Averages the gradients of all wrapped models. A runtime has at most one."""

    stage = Stage.GRADIENTS
    place: tuple[int, int]
    """This rank's index among those of its replica that take different data, and their number."""
    backwards: int
    """How many backward passes have begun, so that the loader can notice misuse."""
    reductions: int
    """How many of the latest batch's backward passes were to reduce."""
    restorable: bool
    """Whether `restore` can still undo the share's reductions."""
    ignored: set[int]
    """The ids of parameters that are meant to differ between replicas."""

    @abstractmethod
    def weigh(self, batch: Batch | None) -> None:
        """Before each batch of a share, again if its weight changes, and with None after them."""

    @abstractmethod
    def finish(self) -> None:
        """A share has ended: reduce, if its last backward pass did not."""

    @abstractmethod
    def were_changed(self) -> bool:
        """Whether the script has written to the gradients since the last batch's backward pass."""

    @abstractmethod
    def restore(self) -> None:
        """For a mend: make the gradients this rank's own again."""

    @abstractmethod
    def abandon(self) -> None:
        """The share is dropped, which leaves gradients of zero."""

    @abstractmethod
    def device(self) -> torch.device:
        """Where the tensors of its collectives lie."""

    @abstractmethod
    def max_in_replica(self, values: Tensor) -> Tensor:
        """Over the ranks that take different data. All of them must call it, failed or not."""

    @abstractmethod
    def has_gradients(self) -> bool: ...

    @abstractmethod
    def require_averaged(self, parameters: Iterable[Tensor]) -> None:
        """Raise if an update of these would use gradients that only this rank has."""


class Runtime(ABC):
    name: str
    """The replica's."""
    key: str
    """What rosters call this replica. A restarted one has another."""
    settings: Settings
    telemetry: Telemetry
    ranks: Ranks
    registry: Registry
    attempt: Attempt | None
    """The open attempt, or else the last one."""
    participants: list[Participant]
    gradients: Gradients | None

    @property
    def open_attempt(self) -> Attempt | None:
        attempt = self.attempt
        return attempt if attempt is not None and attempt.committed is None else None

    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @property
    @abstractmethod
    def is_joining(self) -> bool:
        """Whether it is being healed into a job that has trained already."""

    @abstractmethod
    def add(self, participant: Participant) -> None: ...

    @abstractmethod
    def send(self, event: Event, block: bool = False) -> Attempt | None:
        """Returns `attempt`. With `block`, a round that this begins is over on return."""

    @abstractmethod
    def begin_share(self, claim: Callable[[], Claim | None], meanwhile: Callable[[], None]) -> None:
        """`Event.SHARE`. A share needs its round's answer, so state may always move in it.

        The claim is read for each round, since a heal moves the loader. `meanwhile` runs while a
        round is on the wire.
        """

    @abstractmethod
    def mend(self, claim: Claim) -> None:
        """In every rank: go on with the open attempt in a new quorum, whose round this awaits."""

    @abstractmethod
    def remark(self, kind: RemarkKind, text: str) -> None:
        """Warn, here and among the job's events."""

    @abstractmethod
    def halt(self, error: Exception) -> NoReturn:
        """In every rank of every replica: end the attempt with nothing applied, save, and raise."""

    @abstractmethod
    def retire(self, reason: str) -> NoReturn:
        """Between attempts: leave for good, without ending the job."""

    @abstractmethod
    def between_inner_steps(self) -> None:
        """The replica may drain here: an attempt of LocalSGD or DiLoCo can outlast any grace."""

    @abstractmethod
    def joined(self) -> Attempt | None:
        """Ask about the quorum: the attempt, once its round is over."""

    @abstractmethod
    def request_as(self, caller: object, repeats: bool, start_quorum: Callable[[], None]) -> None:
        """Make the request as `caller`'s. `repeats` says that it ends an iteration."""

    @abstractmethod
    def warn_once(self, text: str) -> None: ...

    @abstractmethod
    def interlude(
        self, text: str, fn: object, parts: int, work: Work, merge: Merge, exclusive: bool = False
    ) -> list[str]:
        """Share work out over the replicas that call this for the script's same `fn`.

        Call it straight from the public function. It returns each part's result.
        """

    @abstractmethod
    def current_step(self) -> int: ...

    @abstractmethod
    def audited(self) -> list[Tensor]: ...

    @abstractmethod
    def updating(self) -> AbstractContextManager[None]:
        """Around a committed step's update: if it breaks off, the replica needs a heal."""

    @abstractmethod
    def give_up(self, error: Exception) -> NoReturn:
        """Leave the job and raise, so that nobody waits for a script that handles the error."""


def runtime_of(manager: object, wrapper: str) -> Runtime:
    runtime = getattr(manager, "ftrt_runtime", None)
    if not isinstance(runtime, Runtime):
        raise ConfigError(f"{wrapper} takes a Manager first, not {type(manager).__name__}")
    if runtime.closed:
        raise ConfigError("the Manager has shut down")
    return runtime
