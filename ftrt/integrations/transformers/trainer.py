"""The training loop: the stock Trainer's steps, over batches that the replicas divide."""

import contextlib
import itertools
import json
import logging
import math
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import DistributedType, PartialState
from accelerate.utils import FullyShardedDataParallelPlugin
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset
from transformers.optimization import GreedyLR
from transformers.trainer import TRAINER_STATE_NAME

import ftrt
from ftrt.integrations._streams import watching
from ftrt.integrations.transformers import options
from ftrt.integrations.transformers.base import replaced
from ftrt.integrations.transformers.callbacks import Callbacks
from ftrt.integrations.transformers.counts import StepCounts, collecting_metrics, give_metrics
from ftrt.integrations.transformers.data import Batch, Epochs
from ftrt.integrations.transformers.evaluation import Evaluating
from ftrt.integrations.transformers.loss import count_items, divides_by_items, weighed
from ftrt.integrations.transformers.progress import Progress
from ftrt.integrations.transformers.saving import EXTRAS_NAME, Saving, newest_held
from ftrt.integrations.transformers.stream import Stream

logger = logging.getLogger("ftrt")


class _Caller(nn.Module):
    """Goes inside our DDP wrapper, so that the Trainer's code can be given the model itself.

    Accelerate would not know how to unwrap ours, and losses depend on the class that it finds.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, passes: Callable[[], object]) -> None:
        passes()


class TrainerMixin(Saving, Evaluating):
    """Makes a subclass of `transformers.Trainer` fault tolerant. List it first among the bases."""

    on_bad_batch: Literal["raise", "skip"] = "raise"
    """As for `ElasticLoader`. Set it before `train()`."""
    _latest: "TrainerMixin | None" = None
    """The last one to have trained in this process."""

    # Setting up.

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        options.check(args, self.model)
        super().create_accelerator_and_postprocess()
        state = self.accelerator.state
        if args.fsdp and state.distributed_type is DistributedType.MULTI_CPU:
            # FSDP2 runs on CPUs, where Accelerate would ignore the option in silence.
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
            if args.mixed_precision != "no":
                state.fsdp_plugin.set_mixed_precision(args.mixed_precision)
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.is_fsdp_enabled = True

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("ftrt's Trainer does not support hyperparameter_search: run a job a trial")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        latest = TrainerMixin._latest
        if latest is not None and os.environ.get("FTRT_LIGHTHOUSE"):
            raise RuntimeError(
                "ftrt's Trainer does not support a second train() in one job, since a restarted "
                "replica would begin with the first: run each phase as a job of its own"
            )
        if latest is not None and latest.manager is not None:  # its hooks may be on this model
            latest.manager.shutdown()
            latest.manager = None
        # If every replica has died, this is all that is left of the job.
        with contextlib.ExitStack() as self._reading:
            self._own_checkpoint = self._reading.enter_context(newest_held(self.args.output_dir))
            return super().train(self._own_checkpoint or resume_from_checkpoint, *args, **kwargs)

    def _wrap_model(self, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        if not training or self.is_fsdp_enabled:
            return super()._wrap_model(model, training, dataloader)
        # Autocast and compilation without PyTorch's DDP. Accelerate prepares a model only once.
        return self.accelerator.prepare_model(model, evaluation_mode=True)

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        self.accelerator.free_memory()
        # So that Accelerate leaves an iterable dataset whole.
        with replaced(self.accelerator.dataloader_config, dispatch_batches=None):
            dataloader = self.get_train_dataloader()
        options.check_dataloader(dataloader)
        kind = Stream if isinstance(dataloader.dataset, IterableDataset) else Epochs
        data = self._data = kind(args, dataloader)
        self._init_training_state(
            data.steps, data.steps_per_epoch, data.epochs, resume_from_checkpoint, trial
        )
        self._prepare_for_training(data.steps, dataloader, resume_from_checkpoint)
        with self._batch_alone():
            self._divides_by_items = divides_by_items(self, data.first_batches())
            if args.torch_compile:
                self._compile(data.first_batches())
        state, self._ignored_keys = self.state, ignore_keys_for_eval
        self._tr_loss, self._total_loss_scalar = torch.tensor(0.0, device=args.device), 0.0
        self._initial_global_step = self._globalstep_last_logged = state.global_step
        self._initial_num_input_tokens_seen = state.num_input_tokens_seen
        self._progress, self.callback_handler = Progress(self, time.time()), Callbacks(self)

        with contextlib.ExitStack() as on_failure:
            manager = on_failure.enter_context(self._join_job())
            on_failure.callback(setattr, self, "manager", None)
            self.control = self.callback_handler.on_train_begin(args, state, self.control)
            if resume_from_checkpoint is not None:
                self._resume(manager, Path(resume_from_checkpoint))
            self._reading.close()
            self._train_steps(manager)
            output = self._finalize_training(trial, data.samples, self._progress.start_time)
            on_failure.pop_all()
        return output

    def _compile(self, batches: Iterator[Any]) -> None:
        """Before joining, or the job would wait for it. A second shape makes the code general."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        self.current_gradient_accumulation_steps = 1
        with collecting_metrics(self, "train"):
            for inputs in itertools.islice(batches, 2):
                self.training_step(self.model_wrapped, inputs, count_items(self, inputs))
        self.model.zero_grad()
        for buffer, before in buffers:
            buffer.copy_(before)

    def _join_job(self) -> "ftrt.Manager":
        args, model = self.args, self.model
        state = {
            "model": ftrt.trainable(model) if hasattr(model, "peft_config") else model,
            "optimizer": self.optimizer.optimizer,
            "scheduler": self.lr_scheduler,
            "trainer": self._progress,
            "data": self._data,
        }
        if self.accelerator.scaler is not None:
            state["scaler"] = self.accelerator.scaler
        manager = self.manager = ftrt.Manager(state=state)
        # Accelerate steps it. Wrapping it lets a donor serve its state without a copy.
        ftrt.Optimizer(manager, self.optimizer.optimizer)
        TrainerMixin._latest = self
        self._run_passes: Callable[[Callable[[], object]], object] = _Caller(model)
        if self.is_fsdp_enabled:
            ftrt.replicate(manager, model)
        else:
            self._run_passes = ftrt.DistributedDataParallel(
                manager,
                _Caller(model),
                bucket_cap_mb=args.ddp_bucket_cap_mb,
                broadcast_buffers=args.ddp_broadcast_buffers,
            )
        self._data.open(manager, self.on_bad_batch)
        return manager

    def _extras(self) -> dict[str, Any]:
        assert self.manager is not None
        return {
            "manager": self.manager.state_dict(),
            # As JSON, like the stock state, since PyTorch would not load NumPy's numbers safely.
            "trainer": json.dumps(self._progress.state_dict()),
            "data": self._data.state_dict(),
            "loader": self._data.loader.state_dict(),
        }

    def _resume(self, manager: "ftrt.Manager", checkpoint: Path) -> None:
        """The stock Trainer has loaded the rest."""
        step, extras = self.state.global_step, None
        # A new job may have other data or batches. Only a stream is costly to find a place in.
        skips = isinstance(self._data, Stream) and not self.args.ignore_data_skip
        if self._own_checkpoint or (skips and (checkpoint / EXTRAS_NAME).exists()):
            extras = torch.load(checkpoint / EXTRAS_NAME, weights_only=True)
        self._data.resume(step, extras)
        if self._own_checkpoint and extras:
            self._progress.load_state_dict(json.loads(extras["trainer"]))
            manager.load_state_dict(extras["manager"])
        else:
            # Replicas that loaded the same checkpoint hold the same state, and need no heal.
            history = zlib.crc32((checkpoint / TRAINER_STATE_NAME).read_bytes())
            manager.load_state_dict({"step": step, "batches_committed": 0, "history": history})

    # The loop.

    def _train_steps(self, manager: "ftrt.Manager") -> None:
        callbacks, progress, state = self.callback_handler, self._progress, self.state
        callbacks.set_reporting(False)
        for share in self._data.loader:  # here a joiner gets the job's state
            if state.global_step == self._initial_global_step:
                callbacks.set_reporting(manager.participating_rank() == 0)
                self._warn_of_idle_replicas(manager.num_participants())
            if self._is_over():
                break
            if self.args.eval_on_start and not progress.evaluated_at_start:
                self._evaluate(None, self._ignored_keys, skip_scheduler=True)
                progress.evaluated_at_start = True
            epoch = self._data.epoch
            with watching(self._data.dataset):
                callbacks.begin("on_epoch_begin", epoch)
            self._data.ready_dataset()
            callbacks.begin("on_step_begin", state.global_step)
            step = manager.current_step()
            updates = self._agree_on_gradients(manager, share)
            if manager.current_step() > step:  # one that `on_bad_batch` skips counts too
                norm, rate = self._update() if updates else (None, self._get_learning_rate())
                self._end_step(epoch, norm, rate)
                if self._is_over():
                    break

    def _warn_of_idle_replicas(self, replicas: int) -> None:
        if (
            replicas > (busy := self.args.gradient_accumulation_steps)
            and self.state.is_world_process_zero
        ):
            logger.warning(
                "the replicas divide a step's gradient_accumulation_steps, which is %d, so %d of "
                "the %d have nothing to do: make it a multiple of their number",
                *(busy, replicas - busy, replicas),
            )

    def _is_over(self) -> bool:
        state = self.state
        return bool(self.control.should_training_stop or state.global_step >= state.max_steps)

    def _agree_on_gradients(self, manager: "ftrt.Manager", share: Any) -> bool:
        """One attempt at a step, whose loss and counts it adds to the job's. True: apply it."""
        callbacks, state = self.callback_handler, self.state
        counts = StepCounts(self, callbacks.reports)
        self.model.zero_grad()
        for number, batch in enumerate(map(self._data.unpack, share)):
            if number:
                self.control = callbacks.on_substep_end(self.args, state, self.control)
            with counts.batch(batch, is_padding=not share.weight):
                self._train_batch(share, batch)
        counts.add_up(manager)
        is_first = manager.participating_rank() == 0
        step, updates = manager.current_step(), manager.should_commit()
        if manager.current_step() == step:
            return False

        if not counts.reporters:  # it has died
            callbacks.set_reporting(is_first)
        loss = share.means["loss"] if updates else math.nan
        if self.args.logging_nan_inf_filter and not math.isfinite(loss):
            loss = self._tr_loss / (1 + state.global_step - self._globalstep_last_logged)
        self._tr_loss += loss
        state.total_flos += counts.flops
        state.num_input_tokens_seen += round(counts.tokens)
        self._epochs_trained = self._data.after_step(counts.mark)
        give_metrics(self, "train", counts.metrics)
        return updates

    def _train_batch(self, share: Any, batch: Batch) -> None:
        with self._batch_alone(), weighed(self, share, batch, self._divides_by_items) as items:
            self._run_passes(lambda: self.training_step(self.model_wrapped, batch.inputs, items))

    def _update(self) -> tuple[Any, float]:
        """Returns the gradients' norm, and the learning rate that was used."""
        args, model, callbacks = self.args, self.model_wrapped, self.callback_handler
        norm = self._clip_grad_norm(model) if args.max_grad_norm > 0 else None
        norm = self._get_grad_norm(model, grad_norm=norm)
        self.control = callbacks.on_pre_optimizer_step(args, self.state, self.control)
        self.optimizer.step()
        self.control = callbacks.on_optimizer_step(args, self.state, self.control)
        rate = self._get_learning_rate()
        awaits_metrics = isinstance(self.lr_scheduler, ReduceLROnPlateau | GreedyLR)
        if not (awaits_metrics or self.accelerator.optimizer_step_was_skipped):
            self.lr_scheduler.step()
        model.zero_grad()
        return norm, rate

    def _end_step(self, epoch: int, norm: Any, rate: float) -> None:
        def announce(event: Callable[..., Any]) -> None:
            self.control = event(self.args, self.state, self.control)
            self._maybe_log_save_evaluate(
                *(self._tr_loss, norm, self.model_wrapped, None, epoch, self._ignored_keys),
                self._progress.start_time,
                learning_rate=rate,
            )

        self.state.global_step += 1
        self.state.epoch = self._epochs_trained
        announce(self.callback_handler.on_step_end)
        if self.control.should_epoch_stop and not self._is_over():
            self._data.end_epoch()
        if self._data.epoch > epoch or self._is_over():
            with watching(self._data.dataset):
                announce(self.callback_handler.on_epoch_end)


class Trainer(TrainerMixin):
    """`transformers.Trainer` with the same arguments, for a script that `ftrt run` starts."""
