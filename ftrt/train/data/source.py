"""All that the loop, a share and its trial know of where batches come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ftrt.errors import StateMismatch
from ftrt.train.core.interface import batches_of
from ftrt.train.data.peers import Peers
from ftrt.train.data.seeds import Seeds


class Assignment(NamedTuple):
    place: int
    """The batch's number within the step."""
    counts: bool = True
    """False for a repeat that pads a share."""


PADDING = Assignment(0, counts=False)


class Seat(NamedTuple):
    """A rank's place in a step."""

    contributor: int | None
    """None for a spare."""
    contributors: int
    rank: int
    ranks: int
    quotas: tuple[int, ...] = ()

    def part(self, count: int) -> Sequence[int]:
        """Its replica's batches of a step that has so many."""
        if self.contributor is None:
            return ()
        return batches_of(self.contributor, self.contributors, count, self.quotas)

    def share(self, part: Sequence[int]) -> list[Assignment]:
        """A replica's `part`, dealt round its ranks. All ranks get as many, and some."""
        share = list(map(Assignment, part[self.rank :: self.ranks]))
        if len(share) * self.ranks < max(len(part), 1):
            share.append(PADDING)
        return share


class Loaded(NamedTuple):
    batch: Any
    samples: int
    """0 if the batch only stands in for one that is not there."""


class Findings(NamedTuple):
    """What the ranks of all replicas have learnt by comparing what they read."""

    conflict: Exception | None = None
    """Their data differs, so the job cannot go on."""
    empty: bool = False
    """The step turned out to have no batch."""
    skippable: bool = True
    """Whether the data can go on after this step."""


class Step(ABC):
    """The batches of one step, at the places 0 to `batches` - 1."""

    position: int
    """How many of the loader's steps came before."""
    batches: int
    batch_size: int
    """That of a full batch."""
    samples: int
    """Of all batches, or the most that they can have. The reduction finds the true number."""

    @abstractmethod
    def fetch(self, seat: Seat, wanted: Sequence[Assignment]) -> Loaded:
        """The first of `wanted`. Prefetching assumes the rest, and then that the seat stays."""

    @abstractmethod
    def fetch_again(self, assignment: Assignment) -> Loaded:
        """Right after `fetch` has raised for it."""

    @abstractmethod
    def stand_in(self, assignment: Assignment) -> Any:
        """Some other batch, in place of one that does not load."""

    @abstractmethod
    def train_seed(self, place: int) -> int | None: ...

    @abstractmethod
    def diagnose(self, place: int, error: Exception) -> int:
        """More about a batch that does not load, as a number for `name_samples`; 0 for nothing."""

    @abstractmethod
    def name_samples(self, diagnoses: Mapping[int, int]) -> str:
        """Those of the bad batches, given by place."""

    @abstractmethod
    def compare(self, peers: Peers, places: Sequence[int]) -> Findings:
        """After each reduction, in every rank of every replica. This rank has read `places`."""


class Source(ABC):
    batches_per_step: int
    seeds: Seeds
    position: int
    """How many steps are done."""

    @abstractmethod
    def step(self) -> Step | None:
        """The one at `position`. None once the data has ended."""

    @abstractmethod
    def advance(self) -> None:
        """That step has committed."""

    def read_ahead(self) -> None:  # noqa: B027 (optional)
        """The training thread has nothing to do, since a round is on the wire."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Let the workers go. A further step starts new ones."""


def require_same(loader: str, state: Mapping[str, Any], settings: Mapping[str, object]) -> None:
    for name, ours in settings.items():
        if name not in state:
            raise StateMismatch(
                f"the job's loader is of another kind than this {loader}, which has {name}={ours}"
            )
        if state[name] != ours:
            raise StateMismatch(
                f"the job's {loader} has {name}={state[name]}, but this one has {ours}"
            )
