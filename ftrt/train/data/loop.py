"""The outer loop of both loaders: one share for each attempt at a step."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from ftrt.errors import ConfigError, StateMismatch
from ftrt.train.core.interface import Attempt, Claim, Event, Runtime
from ftrt.train.data.guard import ShareGuard
from ftrt.train.data.history import History, OnBadBatch
from ftrt.train.data.mending import Workload
from ftrt.train.data.share import Share
from ftrt.train.data.source import Source, Step

logger = logging.getLogger("ftrt")


class Loader:
    _name: str
    _one_loop_covers: str

    def __init__(
        self, runtime: Runtime, source: Source, mend: bool, on_bad_batch: OnBadBatch
    ) -> None:
        self._runtime, self._source = runtime, source
        self._start = 0
        """The position when the latest share was offered or state was loaded."""
        self._exhausted = False
        # With one batch a step, the script may step inside the inner loop.
        mends = bool(mend) and source.batches_per_step > 1 and not runtime.settings.spares
        self._history = History(runtime, mends, on_bad_batch)
        self._guard = ShareGuard(runtime)
        runtime.registry.add_internal("loader", self.load_state_dict, self.state_dict)

    def __iter__(self) -> Iterator[Share]:
        runtime, guard, source = self._runtime, self._guard, self._source
        if runtime.gradients is None:
            raise ConfigError(
                f"{self._name} has no model to weight and reduce the gradients: wrap it in "
                "ftrt.DistributedDataParallel, or call ftrt.replicate, before the loop"
            )
        attempt = self._next_attempt()
        self._warn_of_surprises()
        while attempt is not None and (step := self._step()) is not None:
            try:
                runtime.registry.require_caught_up()
            except StateMismatch as error:
                runtime.give_up(error)
            work = Workload(runtime, attempt, step, self._history, self._claim)
            share = Share(runtime, work, source.seeds, can_grow=source.batches_per_step > 1)
            self._start = step.position
            with guard.offering(share):
                yield share
            if runtime.open_attempt is attempt:
                runtime.send(Event.MOVE_ON)
            attempt = self._next_attempt()
        if attempt is not None:
            runtime.send(Event.DATA_ENDED)
        self._exhausted = True
        source.close()

    def state_dict(self) -> dict[str, Any]:
        """For checkpoints of your own. Heals and the Checkpointer carry it by themselves."""
        self._follow_commit()
        return self._source.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._source.load_state_dict(state)
        self._start, self._guard.share = self._source.position, None

    def _follow_commit(self) -> None:
        if self._source.position == self._start and self._guard.trained:
            self._source.advance()

    def _step(self) -> Step | None:
        self._follow_commit()
        return self._source.step()

    def _warn_of_surprises(self) -> None:
        runtime, ended = self._runtime, self._step() is None
        only_loader = "ftrt.loader.1" not in runtime.registry
        if self._source.position == 0 and runtime.current_step() > 0 and only_loader:
            logger.warning(
                "the job is past step 0, but its %s starts at the first batch: if you resume from "
                "a checkpoint of your own, put loader.state_dict() into it",
                self._name,
            )
        if self._exhausted and ended:
            logger.warning(
                "this %s has finished: one loop covers %s", self._name, self._one_loop_covers
            )

    def _next_attempt(self) -> Attempt | None:
        self._guard.forget_unfinished()
        self._history.between_steps()
        try:
            self._runtime.begin_share(self._first_claim, self._source.read_ahead)
            return self._runtime.joined()
        except TimeoutError as error:
            if self._step() is not None:
                raise
            logger.warning("the last step has committed, so the loop ends although: %s", error)
            return None

    def _first_claim(self) -> Claim | None:
        return None if self._step() is None else self._claim(None, False)

    def _claim(self, held: tuple[int, ...] | None, suspect: bool) -> Claim:
        step, history, gradients = self._step(), self._history, self._runtime.gradients
        assert step is not None and gradients is not None
        return Claim(
            step.batches,
            self._source.batches_per_step,
            gradients.place[1],
            0.0 if self._runtime.settings.spares else history.stopwatch.median_s(),
            history.could_mend,
            held,
            suspect,
        )
