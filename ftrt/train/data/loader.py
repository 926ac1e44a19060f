"""A data loader with which failures do not change the result."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ftrt import _args
from ftrt.errors import ConfigError, StateMismatch
from ftrt.train.core.interface import MAX_BATCHES, Attempt, Claim, Event, runtime_of
from ftrt.train.data.guard import ShareGuard
from ftrt.train.data.history import History, OnBadBatch
from ftrt.train.data.plan import Plan
from ftrt.train.data.share import Share
from ftrt.train.data.source import Fetcher, Reader, SeedFor, check_source

if TYPE_CHECKING:
    from ftrt.train.manager import Manager

logger = logging.getLogger("ftrt")


class ElasticLoader:
    """Each step trains on the next `batches_per_step` batches of one order, whoever is alive.

    Iterating gives one `Share` for each attempt at a step, through all `epochs`; `len()` counts
    their steps. `seed_batches` seeds the global generators of torch, NumPy and Python from each
    batch's place in the order. With `mend`, a share grows by the batches of a replica that has
    died. `on_bad_batch` says what to do about a batch that fails wherever it is computed. The other
    options are those of PyTorch's `DataLoader`.
    """

    def __init__(
        self,
        manager: "Manager",
        dataset: Any,
        batch_size: int,
        batches_per_step: int,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        *,
        drop_last: bool = False,
        seed_batches: bool = True,
        mend: bool = True,
        on_bad_batch: OnBadBatch = "raise",
        **dataloader_options: Any,
    ) -> None:
        self._runtime = runtime = runtime_of(manager, "ElasticLoader")
        check_source("ElasticLoader", dataset, dataloader_options)
        self.dataset, self.batch_size = dataset, _args.whole("batch_size", batch_size, 1)
        self._plan = plan = Plan(
            len(dataset),
            self.batch_size,
            _args.whole("batches_per_step", batches_per_step, 1, MAX_BATCHES),
            bool(shuffle),
            _args.whole("seed", seed),
            bool(drop_last),
        )
        if not plan.kept:
            dropped = f", and drop_last drops a batch of under {batch_size}" * bool(plan.samples)
            raise ConfigError(
                f"nothing to train on: the dataset has {plan.samples} samples{dropped}"
            )
        self._steps = plan.steps_per_epoch * _args.whole("epochs", epochs, 1)
        seed_for: SeedFor = plan.random_seed if seed_batches else lambda *place: None
        reader = Reader(dataset, dataloader_options, runtime.telemetry)
        self._fetcher = Fetcher(reader, plan, self._steps, seed_for)
        self._start = 0
        """The position when the latest share was offered or state was loaded."""
        self._exhausted = False
        # With one batch a step, the script may step inside the inner loop.
        mends = bool(mend) and plan.batches_per_step > 1 and not runtime.settings.spares
        self._history = History(runtime, mends, on_bad_batch)
        self._guard = ShareGuard(runtime)
        runtime.registry.add_internal("loader", self.load_state_dict, self.state_dict)

    def __len__(self) -> int:
        return self._steps

    @property
    def epoch(self) -> int:
        """That of the latest share, counted from 0."""
        return self._start // self._plan.steps_per_epoch

    def __iter__(self) -> Iterator[Share]:
        runtime, guard = self._runtime, self._guard
        if runtime.gradients is None:
            raise ConfigError(
                "ElasticLoader has no model to weight and reduce the gradients: wrap it in "
                "ftrt.DistributedDataParallel, or call ftrt.replicate, before the loop"
            )
        guard.forget_unfinished()
        attempt = self._next_attempt()
        if self._position() == 0 and self._resumed_without_position():
            logger.warning(
                "the job is past step 0, but its ElasticLoader starts at the first batch: if you "
                "resume from a checkpoint of your own, put loader.state_dict() into it"
            )
        if self._exhausted and self._position() >= self._steps:
            logger.warning("this ElasticLoader has finished: one loop covers all of its epochs=")
        while attempt is not None and (position := self._position()) < self._steps:
            try:
                runtime.registry.require_caught_up()
            except StateMismatch as error:
                runtime.give_up(error)
            share = Share(runtime, attempt, self._fetcher, position, self._history, self._claim)
            self._start = position
            with guard.offering(share):
                yield share
            if runtime.open_attempt is attempt:
                runtime.send(Event.MOVE_ON)
            guard.forget_unfinished()
            attempt = self._next_attempt()
        if attempt is not None:
            runtime.send(Event.DATA_ENDED)
        self._exhausted = True
        self._fetcher.close()

    def _resumed_without_position(self) -> bool:
        runtime = self._runtime
        return runtime.current_step() > 0 and "ftrt.loader.1" not in runtime.registry

    def _next_attempt(self) -> Attempt | None:
        self._history.between_steps()
        try:
            self._runtime.begin_share(self._first_claim, self._fetcher.read_ahead)
            return self._runtime.joined()
        except TimeoutError as error:
            if self._position() < self._steps:
                raise
            logger.warning("the last step has committed, so the loop ends although: %s", error)
            return None

    def _first_claim(self) -> Claim | None:
        return self._claim(None, False) if self._position() < self._steps else None

    def _claim(self, held: tuple[int, ...] | None, suspect: bool) -> Claim:
        plan, history, gradients = self._plan, self._history, self._runtime.gradients
        assert gradients is not None
        return Claim(
            plan.batches_of(self._position()),
            plan.batches_per_step,
            gradients.place[1],
            0.0 if self._runtime.settings.spares else history.stopwatch.median_s(),
            history.could_mend,
            held,
            suspect,
        )

    def _position(self) -> int:
        return self._start + self._guard.trained

    def state_dict(self) -> dict[str, int]:
        """For checkpoints of your own. Heals and the Checkpointer carry it by themselves."""
        return {"position": self._position(), **dataclasses.asdict(self._plan)}

    def load_state_dict(self, state: dict[str, int]) -> None:
        for name, ours in dataclasses.asdict(self._plan).items():
            if state[name] != ours:
                raise StateMismatch(
                    f"the job's ElasticLoader has {name}={state[name]}, but this one has {ours}"
                )
        self._start, self._guard.share = state["position"], None
