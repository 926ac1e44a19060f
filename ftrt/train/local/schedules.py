"""Keeps a loaded scheduler level with its donor's.

State is saved inside `optimizer.step()`, and the script steps its schedulers after that. A replica
that loads the state between two steps never runs those lines, so the step is taken for it.
"""

from collections import deque
from collections.abc import Callable, Mapping
from itertools import pairwise

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class Schedules:
    def __init__(self, registered: Callable[[], Mapping[str, LRScheduler]]) -> None:
        self._registered = registered
        self._counts: deque[dict[str, int]] = deque(maxlen=3)
        """Each scheduler's `last_epoch`, at the end of the last few inner steps."""
        self.due: dict[str, int] = {}
        """The same at the latest, of those that advance with every inner step."""
        self._loaded = False

    def observe(self) -> None:
        """At the end of an inner step."""
        counts = {
            key: scheduler.last_epoch
            for key, scheduler in self._registered().items()
            if hasattr(scheduler, "last_epoch") and not isinstance(scheduler, ReduceLROnPlateau)
        }
        self._counts.append(counts)
        steps = list(pairwise(self._counts))
        self.due = {
            key: count
            for key, count in counts.items()
            if (steps or key in self.due)
            and all(old.get(key, count) < new.get(key, 0) for old, new in steps)
        }

    def load(self, due: Mapping[str, int]) -> None:
        self.due, self._loaded = dict(due), True
        self._counts.clear()

    def catch_up(self) -> None:
        """Before an inner step's update."""
        if self._loaded:
            self._loaded = False
            for key, scheduler in self._registered().items():
                if key in self.due and scheduler.last_epoch == self.due[key]:
                    scheduler.step()
