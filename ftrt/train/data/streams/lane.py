"""Cuts one lane of a stream into batches, from any cursor.

A lane is read in windows of whole batches, and each is shuffled by itself. With no shuffling, a
window is one batch. The next window fills while this one empties, so reading is even, and the
lane's end is known with its last batch.
"""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ftrt.errors import ConfigError, StateMismatch
from ftrt.train.data.fingerprint import fingerprint
from ftrt.train.data.plan import Plan
from ftrt.train.data.seeds import Seeds, seed_generators
from ftrt.train.data.streams.cursor import Cursor, pack_state, unpack_state

logger = logging.getLogger("ftrt")

SLOW_REPLAY_S = 5.0

MakeStream = Callable[[int, int], Iterable[Any]]

DOES_NOT_REPEAT = (
    "the stream does not repeat itself, so samples would be lost or trained twice. make_stream "
    "must give the same samples each time, and a state_dict() must hold all that the stream has "
    "buffered. No hook may change the data between epochs. In place of Hugging Face's .shuffle(), "
    "whose buffer is not saved, use shuffle_window"
)


class NotRepeated(StateMismatch):
    @classmethod
    def at(cls, lane: int, batch: int) -> "NotRepeated":
        return cls(f"batch {batch} of lane {lane} was different when read again: {DOES_NOT_REPEAT}")


class Recipe(NamedTuple):
    make_stream: MakeStream
    lanes: int
    batch_size: int
    shuffle_window: int
    seeds: Seeds
    drop_last: bool

    @property
    def window(self) -> int:
        """In batches."""
        return max(-(-self.shuffle_window // self.batch_size), 1)


class Lane:
    """After an error, it must be made anew."""

    def __init__(self, recipe: Recipe, lane: int, cursor: Cursor, number: int) -> None:
        """`cursor` is the one after `number` batches."""
        self._recipe, self._lane = recipe, lane
        self.number = (number - 1) // recipe.window * recipe.window if cursor.state else 0
        """Of the batch that comes next."""
        self.cursor = Cursor()
        self._window: list[Any] = []
        self._coming: list[Any] = []
        """What has been read of the next window."""
        self._state_before_coming = cursor.state
        self._reads = self.number
        self._error: Exception | None = None
        """From reading ahead. It is raised when that window is needed."""
        self._samples: Iterator[Any] | None = None
        """None once the stream has ended or raised."""
        self._stateful: Any = None
        self._open(cursor.state)
        self.catch_up(cursor, number)

    def catch_up(self, cursor: Cursor, number: int) -> None:
        """Read on to a cursor that another has left, and check that we read what it did."""
        began, first = time.monotonic(), self.number
        self.skip_to(number)
        if self.cursor.fingerprint != cursor.fingerprint:
            raise NotRepeated.at(self._lane, number - 1)
        if (took_s := time.monotonic() - began) > SLOW_REPLAY_S and self._stateful is None:
            logger.warning(
                "taking lane %d over meant reading %d batches again, which took %.0f s: give the "
                "stream state_dict() and load_state_dict()",
                *(self._lane, number - first, took_s),
            )

    def skip_to(self, number: int) -> None:
        window = self._recipe.window
        while self.number < number:
            self.take(hashed=self.number // window == (number - 1) // window)

    def take(self, hashed: bool = True) -> list[Any]:
        """The samples of the next batch; none if the lane has ended."""
        recipe, size = self._recipe, self._recipe.batch_size
        least = size if recipe.drop_last else 1
        opening = b"" if self.number else self.opening()
        if not (within := self.number % recipe.window):
            self._next_window()
        start, stop = within * size, (within + 1) * size
        samples = self._window[start:stop] if len(self._window) - start >= least else []
        mark = fingerprint((self.cursor.fingerprint, *samples)) if samples and hashed else b""
        self.number += 1
        self._read_up_to(stop)
        if within + 1 < recipe.window:
            ended = len(self._window) - stop < least
        else:
            ended = len(self._coming) < least and self._error is None
        self.cursor = Cursor(self.cursor.state, mark, ended or not samples, opening)
        return samples

    def opening(self) -> bytes:
        """Before the first `take`. It is empty if the lane is, or has raised."""
        self._read_up_to(self._recipe.batch_size)
        return fingerprint(self._coming) if self._coming else b""

    def _open(self, state: bytes) -> None:
        recipe = self._recipe
        seed_generators(recipe.seeds("open"))  # the same for all lanes, which may divide files
        stream: Any = recipe.make_stream(self._lane, recipe.lanes)
        if not (isinstance(stream, Iterable) or hasattr(stream, "__getitem__")):
            raise ConfigError(f"make_stream must give an iterable, not {type(stream).__name__}")
        if _has_state(stream):
            self._stateful = stream
            self._load(state)
        self._samples = iter(stream)
        if self._stateful is None:
            self._stateful = self._samples if _has_state(self._samples) else None
            self._load(state)

    def _load(self, state: bytes) -> None:
        if state and self._stateful is None:
            raise StateMismatch("the job's stream has state_dict(), but this one does not")
        if state:
            self._stateful.load_state_dict(unpack_state(state))

    def _next_window(self) -> None:
        recipe = self._recipe
        self._read_up_to(recipe.window * recipe.batch_size)
        if self._error is not None:
            raise self._error
        self._window, self._coming = self._coming, []
        self.cursor, self._state_before_coming = Cursor(self._state_before_coming), b""
        if recipe.shuffle_window > 1 and (count := len(self._window)):
            seed = recipe.seeds.always("shuffle", self._lane)
            order = Plan(count, count, 1, True, seed, False).indices(self.number, 0)
            self._window = [self._window[index] for index in order]
        if self._stateful is not None and self._samples is not None:
            self._state_before_coming = pack_state(self._stateful.state_dict(), recipe.lanes)

    def _read_up_to(self, count: int) -> None:
        """A batch's worth at a time, each under its own seed."""
        size = self._recipe.batch_size
        while self._samples is not None and len(self._coming) < count:
            seed_generators(self._recipe.seeds("read", self._lane, self._reads))
            self._reads += 1
            try:
                read = list(itertools.islice(self._samples, size))
            except Exception as error:
                self._error, read = error, []
            self._coming += read
            if len(read) < size:
                self._samples = None


def _has_state(stream: object) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
