"""Reads a rank's lanes ahead of its steps, with PyTorch's DataLoader.

A lane lives in one worker, so each worker is a DataLoader of its own. Nothing that has been read is
thrown away when the lanes are dealt anew: a stream cannot go back without being opened again.
"""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, default_collate

from ftrt.train.data.reader import as_it_is, own_generator
from ftrt.train.data.streams.cursor import Cursor
from ftrt.train.data.streams.lane import Recipe
from ftrt.train.data.streams.lanes import Delivery, Lanes, Request


class Needs(NamedTuple):
    position: int = 0
    cursors: Mapping[int, Cursor] = {}
    now: Sequence[int] = ()
    """The lanes whose batch at `position` is still to come in this share."""
    later: Sequence[int] = ()
    """Those that the rank expects to have in the next steps."""


@dataclass
class _Slot:
    delivery: Delivery | None = None


class _Worker:
    """Each delivery that it hands over makes the DataLoader take one more request."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self.deliveries: Iterator[Delivery] | None = None
        self.in_flight: collections.deque[_Slot] = collections.deque()


class _Requests:
    def __init__(self, take: Callable[[], Request | None]) -> None:
        self._take = take

    def __iter__(self) -> Iterator[Request | None]:
        while True:
            yield self._take()


class Prefetcher:
    def __init__(self, recipe: Recipe, steps: int | None, options: dict[str, Any]) -> None:
        self._recipe, self._steps = recipe, steps
        self._options: dict[str, Any] = {"num_workers": 1, **options}
        self._collate = self._options.pop("collate_fn", None) or default_collate
        self._init_worker = self._options.pop("worker_init_fn", None)
        self._count = max(self._options["num_workers"] or 0, 1)
        self._options["num_workers"] = min(self._options["num_workers"] or 0, 1)
        self._options.pop("persistent_workers", None)  # they last until the loop ends anyway
        own_generator(self._options)
        self._depth: int = self._new_worker(0).loader.prefetch_factor or 0  # it checks the options
        self._workers: dict[int, _Worker] = {}
        self._homes: dict[int, int] = {}
        """The worker of each lane that this rank has ever had."""
        self._slots: dict[tuple[int, int], _Slot] = {}
        """By lane and number: the batches that have been asked for."""
        self._needs = Needs()
        self._stand_in: list[Any] = []

    def expect(self, needs: Needs) -> None:
        if needs.position != self._needs.position:
            self._slots = {key: s for key, s in self._slots.items() if key[1] >= needs.position}
        self._needs, lanes = needs, [*needs.now, *needs.later]
        if new := [lane for lane in dict.fromkeys(lanes) if lane not in self._homes]:
            loads = collections.Counter(self._homes.get(lane) for lane in set(lanes))
            for lane in new:
                self._homes[lane] = home = min(range(self._count), key=loads.__getitem__)
                loads[home] += 1
            for home in {self._homes[lane] for lane in new}:
                self._started(home)

    def take(self, lane: int) -> Delivery:
        """Its batch at the position. It is the first of what was expected."""
        key, home = (lane, self._needs.position), self._homes[lane]
        while (slot := self._slots.get(key)) is None or (delivery := slot.delivery) is None:
            self._receive(home)
        if delivery.error is not None:  # a second try starts anew
            self._slots = {other: s for other, s in self._slots.items() if other[0] != lane}
            return delivery
        # A step that is dropped needs the batch again, and the script may have changed it by then.
        # Opening the lane anew will do, unless that takes a replay.
        del self._slots[key]
        if not self._needs.cursors[lane].state:
            with contextlib.suppress(Exception):
                self._slots[key] = _Slot(delivery._replace(batch=copy.deepcopy(delivery.batch)))
        return delivery

    def stand_in(self) -> Any:
        """Some batch, for padding."""
        lanes = Lanes(self._recipe, self._collate)
        self._stand_in = self._stand_in or [lanes.any_batch()]
        try:
            return copy.deepcopy(self._stand_in[0])
        except Exception:
            return self._stand_in.pop()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.deliveries = None  # which ends its process
        self._workers, self._homes, self._slots, self._stand_in = {}, {}, {}, []

    def _new_worker(self, home: int) -> _Worker:
        init = self._init_worker and functools.partial(_as_worker, self._init_worker, home)
        return _Worker(
            DataLoader(
                Lanes(self._recipe, self._collate),  # type: ignore[arg-type]
                batch_size=None,
                sampler=_Requests(functools.partial(self._next_request, home)),
                collate_fn=as_it_is,
                worker_init_fn=init,
                **self._options,
            )
        )

    def _started(self, home: int) -> Iterator[Delivery]:
        worker = self._workers[home] = self._workers.get(home) or self._new_worker(home)
        if worker.deliveries is None:
            worker.deliveries = iter(worker.loader)
        return worker.deliveries

    def _receive(self, home: int) -> None:
        try:
            delivery = next(self._started(home))
        except BaseException:  # it has died or timed out, and a second try starts another
            if (worker := self._workers.pop(home, None)) is not None:
                worker.deliveries = None
            self._slots = {key: s for key, s in self._slots.items() if s.delivery is not None}
            raise
        self._workers[home].in_flight.popleft().delivery = delivery

    def _next_request(self, home: int) -> Request | None:
        """For the batch that is needed soonest. None only keeps the DataLoader going."""
        position, cursors, now, later = self._needs
        self._workers[home].in_flight.append(slot := _Slot())
        stop = position + self._depth + 1
        for number in range(position, min(stop, self._steps or stop)):
            for lane in now if number == position else later:
                if self._homes[lane] == home and (lane, number) not in self._slots:
                    self._slots[lane, number] = slot
                    return Request(lane, number, cursors[lane], position, len(later))
        return None


def _as_worker(init_worker: Callable[[int], None], home: int, _: int) -> None:
    init_worker(home)
