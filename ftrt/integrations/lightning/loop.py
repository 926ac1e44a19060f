"""Lightning's training loop, rebuilt around steps that may be dropped, and state that may jump.

A step has two halves. First the replicas run their own batches, which changes nothing but the
gradients. Once that has committed, each of them goes through all of the step's batches as one
process would, without computing them: it logs, calls hooks, updates the weights and validates.
"""

import logging
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from ftrt.integrations._streams import watching
from ftrt.integrations.lightning import data, limits
from ftrt.integrations.lightning.agreement import Gatherer
from ftrt.integrations.lightning.attempt import Attempt, Report
from ftrt.integrations.lightning.metrics import MetricStates, Results, agree_on_metrics
from ftrt.integrations.lightning.state import State

if TYPE_CHECKING:
    from ftrt.integrations.lightning.strategy import Strategy

logger = logging.getLogger("ftrt")


class FitLoop(_FitLoop):
    source: data.Indexed | data.Streamed
    _data_fetcher: Any
    _dataset: Any

    def __init__(self, stock: _FitLoop, strategy: "Strategy") -> None:
        self.__dict__.update(vars(stock))
        self._strategy = strategy
        self.results = self.epoch_loop._results = Results(self.trainer.lightning_module)
        self.gatherer = Gatherer(strategy.manager, strategy.root_device)
        self.zeroed_at = -1
        """The global step for which the hooks around `zero_grad` have run."""
        self._warned = False
        self._state: State | None = None
        self._resumed: dict[str, Any] | None = None
        self.trainer.callbacks.insert(0, _AroundValidation(strategy))

    def setup_data(self) -> None:
        if self._combined_loader is not None:
            return
        trainer, connector = self.trainer, self.trainer._accelerator_connector
        shards, connector.use_distributed_sampler = connector.use_distributed_sampler, False
        super().setup_data()
        connector.use_distributed_sampler = shards
        if self._combined_loader is not None and self._data_fetcher and self.max_batches:
            self._data_fetcher.teardown()  # Lightning has started its workers
            self._data_fetcher = None
            self.source = data.source_of(trainer, self._combined_loader.flattened)
            self._dataset = self._combined_loader.flattened[0].dataset

    def on_save_checkpoint(self) -> dict[str, Any]:
        ours = {"ftrt": self._state.of_epoch()} if self._state else {}
        return super().on_save_checkpoint() | ours

    def on_load_checkpoint(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict.get("ftrt", {})

    def run(self) -> None:
        self.setup_data()
        if self.trainer.limit_train_batches == 0 or not self.max_batches:
            return
        trainer, strategy = self.trainer, self._strategy
        self._per_step = trainer.accumulate_grad_batches
        self.metrics = MetricStates(trainer.lightning_module)
        self._state = state = State(self, strategy)
        if self._resumed is not None:
            state.resume(self._resumed)
        state.register()
        completed = self.epoch_progress.current.completed
        self.on_run_start()
        self.epoch_progress.current.completed = completed  # Lightning skips a resumed epoch's end

        # Asking for a share is where a heal or a Checkpointer may replace the whole state. A job
        # that stops early asks once more too, so that a checkpoint that is due gets written.
        for share in self.source.loader:
            with strategy.together():
                if not self._ready_for_step():
                    break
            if committed := self._attempt(share):
                with strategy.together():
                    self._apply(*committed)
        with strategy.together():
            self._finish_what_was_begun()
            self.on_run_end()
        self.metrics.sync_ranks(True)

    # Epochs.

    def _ready_for_step(self) -> bool:
        assert self._state is not None
        self._finish_what_was_begun()
        if self.done:
            return False
        epochs, loop = self.epoch_progress, self.epoch_loop
        if self.in_epoch:
            self._state.catch_up(self._call_epoch_start)
            return True
        epochs.increment_ready()
        self._call_epoch_start()
        epochs.increment_started()
        loop.reset()
        self._state.epoch_begun = self.trainer.current_epoch
        if loop.done:  # a hook has asked to stop
            self._end_epoch()
        return self.in_epoch

    @property
    def in_epoch(self) -> bool:
        return self.epoch_progress.current.started > self.epoch_progress.current.completed

    def _call_epoch_start(self) -> None:
        self.trainer._logger_connector.epoch_end_reached()
        with watching(self._dataset):
            call._call_callback_hooks(self.trainer, "on_train_epoch_start")
            call._call_lightning_module_hook(self.trainer, "on_train_epoch_start")

    def _finish_what_was_begun(self) -> None:
        """A Lightning checkpoint is written in a hook, so its batch or epoch is not over."""
        loop = self.epoch_loop
        batches: Any = loop.batch_progress.current
        if batches.completed < batches.processed:
            self.trainer._logger_connector._first_loop_iter = False
            self._end_batch()
        if self.in_epoch and loop.done:
            self._end_epoch()

    def _end_epoch(self) -> None:
        trainer, loop, epochs = self.trainer, self.epoch_loop, self.epoch_progress
        connector = trainer._logger_connector
        connector.epoch_end_reached()
        if epochs.current.processed < epochs.current.started:
            epochs.increment_processed()
            with watching(self._dataset):
                call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=False)
                call._call_lightning_module_hook(trainer, "on_train_epoch_end")
            agree_on_metrics(trainer, self._strategy.agree)
            call._call_callback_hooks(trainer, "on_train_epoch_end", monitoring_callbacks=True)
        connector.on_epoch_end()
        if loop._num_ready_batches_reached():
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        loop._batches_that_stepped -= 1  # the epoch's values are logged at its last step
        connector.update_train_epoch_metrics()
        loop._batches_that_stepped += 1
        epochs.increment_completed()

    # The first half of a step.

    def _attempt(self, share: Any) -> tuple[Attempt, list[Report]] | None:
        trainer, loop, strategy = self.trainer, self.epoch_loop, self._strategy
        if trainer.accumulate_grad_batches != self._per_step:
            limits.refuse("a change of accumulate_grad_batches", limits.FIXED_STEP)
        first = loop.batch_progress.current.ready // self._per_step * self._per_step
        trainer._logger_connector._first_loop_iter = False
        self._zero_grad(first)
        attempt, step = (
            Attempt(trainer, self.results, self.metrics),
            strategy.manager.current_step(),
        )
        attempt.train(self.source.batches(share, first))
        replicas = self.gatherer.gather_and_vote((strategy.writer.claim(), attempt.reports))
        if replicas is None and strategy.manager.current_step() == step:
            return None
        if replicas is None:  # on_bad_batch has skipped it: as if training_step had returned None
            trainer.lightning_module.zero_grad()
            places = range(first, min(first + self._per_step, self.max_batches))
            return attempt, [
                Report(p, p + 1 == self.max_batches, [], {}, {}, False) for p in places
            ]
        claims = [ranks[0][0] for ranks in replicas]
        chosen = claims.index(max(claims)) == strategy.manager.participating_rank()
        strategy.writer.after_step(chosen)
        self._warn_of_idle_ranks(len(replicas) * trainer.world_size)
        reports = [Report(*report) for ranks in replicas for _, own in ranks for report in own]
        reports.sort(key=lambda report: report.batch_idx)
        reported = [report.batch_idx for report in reports]
        end = reported[-1] + 1 if reports[-1].is_last else first + self._per_step
        if reported != list(range(first, end)):
            raise RuntimeError(f"the step has the batches {first} to {end - 1}, but ran {reported}")
        return attempt, reports

    def _zero_grad(self, batch_idx: int) -> None:
        """The hooks may do more than that, so a step that is tried again skips them."""
        optimization, optimizer = self.epoch_loop.automatic_optimization, self.trainer.optimizers[0]
        if self.zeroed_at != self.trainer.global_step:
            self.zeroed_at = self.trainer.global_step
            optimization._on_before_zero_grad(optimizer)
            optimization._optimizer_zero_grad(batch_idx, optimizer)
        self.trainer.lightning_module.zero_grad()

    def _warn_of_idle_ranks(self, ranks: int) -> None:
        if ranks > self._per_step and not self._warned:
            self._warned = True
            logger.warning(
                "accumulate_grad_batches=%d counts the batches of a step in the whole job, so some "
                "of its %d ranks have nothing to do: raise it to a multiple of that",
                *(self._per_step, ranks),
            )

    # The second half.

    def _apply(self, attempt: Attempt, reports: list[Report]) -> None:
        trainer, loop = self.trainer, self.epoch_loop
        progress = loop.batch_progress
        for report in reports:
            if report.batch_idx < progress.current.ready:  # the job resumed in mid-step
                continue
            progress.is_last_batch = report.is_last
            progress.increment_ready()
            progress.increment_started()
            self.results.batch = attempt.batch
            self.metrics.apply(report.metric_updates)
            for note in report.notes:
                self.results.apply(note)
            trainer.should_stop = trainer.should_stop or report.should_stop
            own = move_data_to_device(report.outputs, self._strategy.root_device)
            if report is reports[-1]:
                attempt.finish_gradients(len(reports))
                self._update(own.get("loss"))
            progress.increment_processed()
            loop.update_lr_schedulers("step", update_plateau_schedulers=False)
            if progress.is_last_batch:
                loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            self._call_batch_end(
                own and attempt.outputs | own, attempt.batch, report is reports[-1]
            )
            self._end_batch()
            if loop.done:
                self._end_epoch()
                break

    def _update(self, loss: Tensor | None) -> None:
        losses = [loss]

        def closure() -> Tensor | None:
            return losses.pop() if losses else limits.refuse_second_closure()

        self.epoch_loop.automatic_optimization._optimizer_step(self.batch_idx, closure)

    def _call_batch_end(self, outputs: dict[str, Any], batch: Any, stepped: bool) -> None:
        """ModelCheckpoint comes after the module, so that a resumed job has missed no hook."""
        trainer, arguments = self.trainer, (outputs, batch, self.batch_idx)
        module = trainer.lightning_module
        last = [c for c in trainer.callbacks if isinstance(c, ModelCheckpoint | Timer)]
        before, module._current_fx_name = module._current_fx_name, "on_train_batch_end"
        for callback in trainer.callbacks:
            if callback not in last:
                callback.on_train_batch_end(trainer, module, *arguments)
        module.on_train_batch_end(*arguments)
        for callback in last if stepped else ():  # once a step, as all must agree on the time
            callback.on_train_batch_end(trainer, module, *arguments)
        module._current_fx_name = before

    def _end_batch(self) -> None:
        connector = self.trainer._logger_connector
        connector.on_batch_end()
        self.epoch_loop.batch_progress.increment_completed()
        connector.update_train_step_metrics()
        self.epoch_loop.on_advance_end(self._data_fetcher)


class _AroundValidation(Callback):
    """The first of the callbacks, so that the others see the same metrics in every replica."""

    def __init__(self, strategy: "Strategy") -> None:
        self._strategy = strategy

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _in_training(trainer):
            trainer.fit_loop.metrics.sync_ranks(True)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if _in_training(trainer):
            agree_on_metrics(trainer, self._strategy.agree)
            trainer.fit_loop.metrics.sync_ranks(False)


def _in_training(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking
