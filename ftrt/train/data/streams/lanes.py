"""The lanes that one process has open, as a dataset whose keys are requests for batches."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ftrt._torch.data import as_if_no_worker
from ftrt.errors import ConfigError, describe
from ftrt.train.data.seeds import seed_generators
from ftrt.train.data.streams.cursor import Cursor
from ftrt.train.data.streams.lane import Lane, Recipe

IDLE_LANES = 16
"""So many stay open after they have gone to another rank, since they often come back."""
REHEARSALS = (1, 4, 16, 64, 256, 1024, 4096)
"""In which windows. Hugging Face's state is right until its first shuffle buffer is used up."""
_STAND_INS = 4


class Request(NamedTuple):
    lane: int
    number: int
    """Of the batch."""
    cursor: Cursor
    """The lane's, as committed after `position` batches."""
    position: int
    lanes_held: int


class Delivery(NamedTuple):
    batch: Any = None
    samples: int = 0
    follows: bytes = b""
    """The fingerprint in the cursor before it."""
    cursor: Cursor | None = None
    """The one after it. None if the stream itself raised."""
    error: Exception | None = None


class Lanes:
    def __init__(self, recipe: Recipe, collate: Callable[[list[Any]], Any]) -> None:
        self._recipe, self._collate = recipe, collate
        self._open: dict[int, Lane] = {}
        """The one that was read last comes last."""
        self._failed: dict[int, tuple[int, Exception]] = {}
        """At which batch. Those after it are not worth a replay that would fail again."""

    def __getitem__(self, request: Request | None) -> Delivery:
        if request is None:
            return Delivery()
        failed_at, earlier = self._failed.get(request.lane, (request.number, None))
        if request.position <= failed_at < request.number:
            return Delivery(error=earlier)
        self._failed.pop(request.lane, None)
        try:
            # A stream that sees a worker divides itself once more, and may count differently.
            with as_if_no_worker():
                lane = self._lane_at(request)
                follows, samples = lane.cursor.fingerprint, lane.take()
        except Exception as error:
            self._open.pop(request.lane, None)
            self._failed[request.lane] = request.number, (sent := _for_the_rank(error))
            return Delivery(error=sent)
        try:
            batch = self._collated(samples, request.lane, request.number) if samples else None
        except Exception as error:
            return Delivery(None, len(samples), follows, lane.cursor, _for_the_rank(error))
        return Delivery(batch, len(samples), follows, lane.cursor)

    def any_batch(self) -> Any:
        """The first of some lane, since that takes no replay."""
        recipe, errors = self._recipe._replace(shuffle_window=0), []
        for lane in range(recipe.lanes):
            try:
                if samples := Lane(recipe, lane, Cursor(), 0).take():
                    return self._collated(samples, lane, 0)
            except Exception as error:
                errors.append(error)
            if len(errors) == _STAND_INS:
                break
        full = "full " * recipe.drop_last
        raise (
            errors[0] if errors else ConfigError(f"nothing to train on: no lane has a {full}batch")
        )

    def _lane_at(self, request: Request) -> Lane:
        recipe, (index, number, cursor, position, lanes_held) = self._recipe, request
        lane = self._open.pop(index, None)
        if lane is None or lane.number > number or (lane.number < position and cursor.state):
            lane = Lane(recipe, index, cursor, position)
        elif lane.number < position:
            lane.catch_up(cursor, position)
        elif index == 0 and lane.number == number and self._rehearses(lane):
            lane = Lane(recipe, index, lane.cursor, number)
        lane.skip_to(number)
        self._open[index] = lane
        while len(self._open) > lanes_held + IDLE_LANES:
            del self._open[next(iter(self._open))]
        return lane

    def _rehearses(self, lane: Lane) -> bool:
        """A stream that cannot be taken over must fail early, and not at the job's first fault."""
        window, within = divmod(lane.number - 1, self._recipe.window)
        due = REHEARSALS if lane.cursor.state else REHEARSALS[:1]
        return window in due and not within and not lane.cursor.ended

    def _collated(self, samples: list[Any], lane: int, number: int) -> Any:
        seed_generators(self._recipe.seeds("load", lane, number))
        return self._collate(samples)


def _for_the_rank(error: Exception) -> Exception:
    """A worker's error must survive pickling, which drops its traceback."""
    if get_worker_info() is None:
        return error
    trace, sent = "".join(traceback.format_exception(error)), None
    with contextlib.suppress(Exception):
        sent = pickle.loads(pickle.dumps(error))
    sent = sent or RuntimeError(describe(error))
    sent.add_note(f"In the loader's worker:\n{trace}")
    return sent
