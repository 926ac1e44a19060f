"""The steps of a stream. Its cursors travel with each step, and count once that has committed."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ftrt.errors import StateMismatch
from ftrt.train.data.peers import Peers
from ftrt.train.data.seeds import generators_kept
from ftrt.train.data.source import Assignment, Findings, Loaded, Seat, Source, Step, require_same
from ftrt.train.data.streams.cursor import Cursor
from ftrt.train.data.streams.lane import DOES_NOT_REPEAT, Lane, NotRepeated, Recipe
from ftrt.train.data.streams.prefetch import Needs, Prefetcher

logger = logging.getLogger("ftrt")

_ROOM = 128
"""Bytes by which a cursor may grow in a step, before sending it takes a second collective."""
_NOT_REPEATED = 1
_SHOWN_LANES = 64

Cursors = dict[int, Cursor]
"""By lane, for those that have not ended, in the order of their places."""


class StreamSource(Source):
    def __init__(self, recipe: Recipe, steps: int | None, options: dict[str, Any]) -> None:
        self._recipe, self._steps = recipe, steps
        self._prefetcher = Prefetcher(recipe, steps, options)
        self.batches_per_step, self.seeds = recipe.lanes, recipe.seeds
        self._settings = {
            "lanes": recipe.lanes,
            "batch_size": recipe.batch_size,
            "shuffle_window": recipe.shuffle_window,
            "seed": recipe.seeds.seed,
            "drop_last": recipe.drop_last,
        }
        self._move_to(0, dict.fromkeys(range(recipe.lanes), Cursor()))

    def step(self) -> "StreamStep | None":
        in_range = self._steps is None or self.position < self._steps
        return self._step if self._step.batches and in_range else None

    def advance(self) -> None:
        self._move_to(self.position + 1, self._step.cursors_after())

    def state_dict(self) -> dict[str, Any]:
        cursors = msgspec.msgpack.encode(list(self._step.cursors.items()))
        return {"position": self.position, **self._settings, "cursors": cursors}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require_same("StreamLoader", state, self._settings)
        try:
            cursors = msgspec.msgpack.decode(state["cursors"], type=list[tuple[int, Cursor]])
        except msgspec.DecodeError as error:
            raise StateMismatch(f"the StreamLoader's cursors are damaged: {error}") from None
        self._move_to(state["position"], dict(cursors))

    def close(self) -> None:
        self._prefetcher.close()

    def _move_to(self, position: int, cursors: Cursors) -> None:
        self.position = position
        self._step = StreamStep(self._recipe, self._prefetcher, position, cursors)


class StreamStep(Step):
    """Each lane that has not ended has given `position` batches."""

    def __init__(
        self, recipe: Recipe, prefetcher: Prefetcher, position: int, cursors: Cursors
    ) -> None:
        self._recipe, self._prefetcher = recipe, prefetcher
        self.position, self.cursors, self._lanes = position, cursors, list(cursors)
        self.batches, self.batch_size = len(cursors), recipe.batch_size
        self.samples = self.batches * self.batch_size
        self._own: dict[int, Cursor] = {}
        """By place: the cursors after the batches that this rank has read."""
        self._all: dict[int, Cursor] = {}
        """The same of all contributors, as of the latest reduction."""

    def fetch(self, seat: Seat, wanted: Sequence[Assignment]) -> Loaded:
        now, later = self._lanes_of(wanted), self._lanes_of(seat.share(seat.part(self.batches)))
        self._prefetcher.expect(Needs(self.position, self.cursors, now, later))
        return self.fetch_again(wanted[0])

    def fetch_again(self, assignment: Assignment) -> Loaded:
        if not assignment.counts:
            return Loaded(self.stand_in(assignment), 0)
        place, lane = assignment.place, self._lanes[assignment.place]
        self._own.pop(place, None)
        batch, samples, follows, cursor, error = self._prefetcher.take(lane)
        if cursor is not None:
            if follows != self.cursors[lane].fingerprint:  # we read ahead, and another trained
                raise NotRepeated.at(lane, self.position - 1)
            self._own[place] = cursor
        if error is not None:
            raise error
        return Loaded(batch if samples else self.stand_in(assignment), samples)

    def stand_in(self, assignment: Assignment) -> Any:
        return self._prefetcher.stand_in()

    def train_seed(self, place: int) -> int | None:
        return self._recipe.seeds("train", self._lanes[place], self.position)

    def diagnose(self, place: int, error: Exception) -> int:
        return _NOT_REPEATED if isinstance(error, NotRepeated) else 0

    def name_samples(self, diagnoses: Mapping[int, int]) -> str:
        lanes, window = sorted(self._lanes[place] for place in diagnoses), self._recipe.window
        first = self.position // window * window * self.batch_size
        more = f" and {len(lanes) - _SHOWN_LANES} more" * (len(lanes) > _SHOWN_LANES)
        where = f"lane {lanes[0]}" if len(lanes) == 1 else f"the lanes {lanes[:_SHOWN_LANES]}{more}"
        if _NOT_REPEATED in diagnoses.values():
            return f"{where}, since {DOES_NOT_REPEAT}"
        return f"some of the samples {first} to {first + window * self.batch_size - 1} of {where}"

    def compare(self, peers: Peers, places: Sequence[int]) -> Findings:
        own = {p: msgspec.msgpack.encode(self._own[p]) for p in places if p in self._own}
        width = max(len(cursor.state) for cursor in self.cursors.values()) + _ROOM
        rows = peers.merge(own, self.batches, width)
        self._all = {p: msgspec.msgpack.decode(row, type=Cursor) for p, row in rows.items()}
        whole = len(self._all) == self.batches
        empty = whole and not any(cursor.fingerprint for cursor in self._all.values())
        conflict = None if self.position else self._compare_openings(peers)
        return Findings(conflict, empty, skippable=whole)

    def _compare_openings(self, peers: Peers) -> Exception | None:
        """Mistakes in `make_stream` that a job with no fault would never come upon."""
        openings = [cursor.opening for cursor in self._all.values() if cursor.opening]
        if len(openings) > 1 and len(set(openings)) == 1:
            logger.warning(
                "all lanes begin with the same samples, so each would be trained %d times: "
                "make_stream(lane, lanes) must give only that lane's part of the data",
                len(openings),
            )
        theirs = self._all[0].opening if 0 in self._all and 0 not in self._own else b""
        differs = bool(theirs) and self._opening_here() not in (b"", theirs)
        if peers.extremes(int(differs)) in (None, (0, 0)):
            return None
        return StateMismatch(
            f"lane 0 begins with other samples in another process: {DOES_NOT_REPEAT}"
        )

    def _opening_here(self) -> bytes:
        try:
            with generators_kept():
                return Lane(self._recipe, 0, Cursor(), 0).opening()
        except Exception:  # it is judged if this rank ever has to read that lane
            return b""

    def cursors_after(self) -> Cursors:
        """The last lane takes the place of one that ends, so the others stay with their ranks."""
        lanes = [(lane, self._all[place]) for place, lane in enumerate(self._lanes)]
        for place in reversed(range(self.batches)):
            if lanes[place][1].ended:
                lanes[place] = lanes[-1]
                lanes.pop()
        return dict(lanes)

    def _lanes_of(self, assignments: Sequence[Assignment]) -> list[int]:
        return [self._lanes[place] for place, counts in assignments if counts]
