"""The steps of a dataset that can be indexed, loaded ahead of the shares that ask for them."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ftrt.errors import StateMismatch
from ftrt.train.data.peers import Peers
from ftrt.train.data.plan import Order
from ftrt.train.data.reader import Key, Reader
from ftrt.train.data.seeds import Seeds
from ftrt.train.data.source import Assignment, Findings, Loaded, Seat, Source, Step

_INDICES_AHEAD = 2048
_STAND_INS = 4
_SHOWN_SAMPLES = 64

Number = tuple[int, int]
"""A batch's epoch, and its number within that."""


class IndexedSource(Source):
    def __init__(
        self, reader: Reader, order: Order, epochs: int, seeds: Seeds, dataset_changes: bool
    ) -> None:
        """If the dataset changes between epochs, each is read anew, by new workers."""
        self.reader, self.order, self.epochs, self.seeds = reader, order, epochs, seeds
        self._dataset_changes, self._epoch_read = dataset_changes, 0
        self.batches_per_step, self.position = order.batches_per_step, 0
        self._step: IndexedStep | None = None
        self._batches: Iterator[Any] = iter(())
        self._coming: collections.deque[Number] = collections.deque()
        """The batches that `_batches` is known to give next."""
        self._ahead: list[Any] = []
        """The first of them, or the error that loading it raised, if it has been read already."""

    def step(self) -> "IndexedStep | None":
        if self._step is None or self._step.position != self.position:
            self._step = self._step_at(self.position)
        return self._step

    def advance(self) -> None:
        self.position += 1

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, **self.order.state_at(self.position)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.order.require_same(state)
        self.position = state["position"]

    def close(self) -> None:
        self._batches, self._coming, self._ahead = iter(()), collections.deque(), []
        self.reader.close()

    def read_ahead(self) -> None:
        """Load the step's first batch, in case the seat stays."""
        if self._coming and not self._ahead:
            try:
                self._ahead = [next(self._batches), None]
            except Exception as error:  # it belongs inside `for batch in share`
                self._ahead = [None, error]

    def fetch(self, step: "IndexedStep", seat: Seat, wanted: Sequence[Assignment]) -> Any:
        number = step.number(wanted[0].place)
        if self._dataset_changes and number[0] != self._epoch_read:
            self.close()
            self._epoch_read = number[0]
        ahead, self._ahead = self._ahead, []
        if not self._coming or self._coming[0] != number:
            ahead = []
            self._batches = self.reader.read(lambda: self._keys(step, seat, wanted))
        try:
            batch, error = ahead or (next(self._batches), None)
            if error is not None:
                raise error
        except BaseException:
            self._coming = collections.deque()
            raise
        self._coming.popleft()
        return batch

    def key(self, number: Number) -> Key:
        return self.order.indices(*number), self.seeds("load", *number)

    def _step_at(self, position: int) -> "IndexedStep | None":
        epoch, within = self.order.locate(position, self.epochs)
        return IndexedStep(self, position, epoch, within) if epoch < self.epochs else None

    def _numbers(
        self, step: "IndexedStep | None", seat: Seat, wanted: Sequence[Assignment]
    ) -> Iterator[Number]:
        while step is not None:
            yield from (step.number(assignment.place) for assignment in wanted)
            if step.ends_epoch and (self._dataset_changes or not self.order.is_known_ahead):
                return
            step = self._step_at(step.position + 1)
            wanted = seat.share(seat.part(step.batches)) if step else ()

    def _keys(self, step: "IndexedStep", seat: Seat, wanted: Sequence[Assignment]) -> Iterator[Key]:
        numbers = self._numbers(step, seat, wanted)
        coming = self._coming = collections.deque()
        # Many at a time, since code that runs once between two batches runs from a cold cache.
        # Few at first, since a mend or a join is waiting, and the seat may soon change again.
        size, most = 1, max(_INDICES_AHEAD // step.batch_size, 1)
        coming.extend(run := list(itertools.islice(numbers, size)))
        while run:
            size = min(2 * size, most)
            keys, run = list(map(self.key, run)), list(itertools.islice(numbers, size))
            coming.extend(run)
            yield from keys


class IndexedStep(Step):
    def __init__(self, source: IndexedSource, position: int, epoch: int, within: int) -> None:
        self._source, self._order = source, source.order
        self.position, self._epoch = position, epoch
        self._first = within * source.batches_per_step
        left = self._order.batches_in(epoch) - self._first
        self.batches = min(left, source.batches_per_step)
        self.ends_epoch = left == self.batches
        self.samples = self._order.samples_in(epoch, self._first, self.batches)
        self.batch_size = self._order.batch_size or self._samples_of(0)

    def number(self, place: int) -> Number:
        return self._epoch, self._first + place

    def fetch(self, seat: Seat, wanted: Sequence[Assignment]) -> Loaded:
        return Loaded(self._source.fetch(self, seat, wanted), self._samples_of(wanted[0].place))

    def fetch_again(self, assignment: Assignment) -> Loaded:
        place = assignment.place
        return Loaded(self._load_here(self.number(place)), self._samples_of(place))

    def stand_in(self, assignment: Assignment) -> Any:
        epoch, batch = self.number(assignment.place)
        batches = self._order.batches_in(epoch)
        *others, last = ((epoch, (batch - n**3) % batches) for n in range(1, _STAND_INS + 1))
        for other in others:
            with contextlib.suppress(Exception):
                return self._load_here(other)
        return self._load_here(last)

    def train_seed(self, place: int) -> int | None:
        return self._source.seeds("train", *self.number(place))

    def diagnose(self, place: int, error: Exception) -> int:
        """Which sample of the batch, counted from 1, raises even when it is loaded alone."""
        indices, seed = self._source.key(self.number(place))
        for culprit, index in enumerate(indices, 1):
            try:
                self._source.reader.load_here(([index], seed))
            except Exception:
                return culprit
        return 0

    def name_samples(self, diagnoses: Mapping[int, int]) -> str:
        samples = []
        for place, culprit in diagnoses.items():
            indices = self._order.indices(*self.number(place))
            samples += [indices[culprit - 1]] if culprit else indices
        if len(samples) == 1:
            return f"sample {samples[0]}"
        more = f" and {len(samples) - _SHOWN_SAMPLES} more" * (len(samples) > _SHOWN_SAMPLES)
        some = "" if diagnoses and all(diagnoses.values()) else "some of "
        return f"{some}the samples {samples[:_SHOWN_SAMPLES]}{more}"

    def compare(self, peers: Peers, places: Sequence[int]) -> Findings:
        """At an epoch's first step. A replica that comes later compares when it loads the state."""
        own = None if self._first else self._order.checksum(self._epoch)
        if own is None or peers.extremes(own) in (None, (own, own)):
            return Findings()
        return Findings(conflict=StateMismatch(self._order.differs(self._epoch)))

    def _samples_of(self, place: int) -> int:
        return self._order.samples_in(*self.number(place), 1)

    def _load_here(self, number: Number) -> Any:
        return self._source.reader.load_here(self._source.key(number))
