"""What a replica that joins or resumes needs of the Trainer."""

import io
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.loops import _Loop
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities import apply_to_collection

from ftrt.integrations.lightning.limits import refuse

if TYPE_CHECKING:
    from ftrt.integrations.lightning.loop import FitLoop
    from ftrt.integrations.lightning.strategy import Strategy

_LEFT_OUT_BY_MODEL_CHECKPOINT = (
    *("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation"),
    "current_score",
)
_SHOWN = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class State:
    """It is a Lightning checkpoint, so that the hooks which save and load one take part."""

    def __init__(self, loop: "FitLoop", strategy: "Strategy") -> None:
        self._loop, self._strategy, self._trainer = loop, strategy, loop.trainer
        self._savers = [c for c in loop.trainer.callbacks if isinstance(c, ModelCheckpoint)]
        self.epoch_begun: int | None = None
        """The latest for which this process has called `on_train_epoch_start`."""

    def register(self) -> None:
        manager, module = self._strategy.manager, self._trainer.lightning_module
        _unpack(self._save())  # what cannot move fails now, and not in the first heal
        owners = {"model": module, "optimizer": self._trainer.optimizers[0]}
        if (scaler := getattr(self._trainer.precision_plugin, "scaler", None)) is not None:
            owners["scaler"] = scaler  # so that the manager knows that overflows are ordinary
        for key, owner in owners.items():
            manager.register_state_dict_fn(key, owner.load_state_dict, owner.state_dict)
        manager.register_state_dict_fn("trainer", self._heal, self._save)

    # The sums of the epoch so far, which Lightning's own checkpoints lack.

    def of_epoch(self) -> dict[str, Any]:
        connector = self._trainer._logger_connector
        return {
            "results": self._loop.results.state_dict(),
            "metrics": self._loop.metrics.state_dict(),
            "shown": {name: getattr(connector, name) for name in _SHOWN},
        }

    def _load_epoch(self, saved: dict[str, Any]) -> None:
        saved = move_data_to_device(saved, self._strategy.root_device)
        self._loop.results.load_state_dict(saved["results"])
        self._loop.metrics.load_state_dict(saved["metrics"])
        vars(self._trainer._logger_connector).update(saved["shown"])

    # `fit(ckpt_path=)`.

    def resume(self, saved: dict[str, Any]) -> None:
        """Lightning has loaded a checkpoint, which may be from a run without ftrt."""
        if saved:
            self._load_epoch(saved)
        loop, per_step = self._loop, self._trainer.accumulate_grad_batches
        epochs: Any = loop.epoch_progress
        batches: Any = loop.epoch_loop.batch_progress
        for count in (batches.current, batches.total):
            count.ready = count.started = count.processed
        for count in (epochs.current, epochs.total):
            count.ready = count.started
        if batches.current.processed >= loop.max_batches:
            batches.is_last_batch = True
        steps, spare_batches = divmod(batches.current.processed, per_step)
        step_is_over = batches.is_last_batch or not spare_batches
        if step_is_over and batches.current.completed == batches.current.processed:
            loop.epoch_loop._batches_that_stepped = self._trainer.global_step
        self._settle()
        if batches.is_last_batch or not epochs.current.started:
            loop.source.seek(epochs.current.started, 0)
        else:
            loop.source.seek(epochs.current.started - 1, steps)
        step = {"step": self._trainer.global_step, "batches_committed": 0}
        self._strategy.manager.load_state_dict(step)

    def _settle(self) -> None:
        """After a load, the counters alone say where the loop stands."""
        loop = self._loop
        _Loop.restarting.fset(loop, False)
        for part in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            part.on_iteration_done()
        if not (loop.epoch_loop.batch_progress.is_last_batch or loop.epoch_loop.done):
            # If max_steps or a callback had cut the epoch short, it goes on.
            counts: Any = (loop.epoch_progress.current, loop.epoch_progress.total)
            for count in counts:
                count.processed = count.completed = max(count.started - 1, 0)

    # Heals, and a Checkpointer.

    def _save(self) -> bytes:
        trainer, loop = self._trainer, self._loop
        with self._strategy.lending_weights() as weights:
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        if checkpoint["state_dict"] is weights:  # unless a hook has replaced it
            del checkpoint["state_dict"]
        for key in [*filter(lambda key: "hparams" in key or "hyper_param" in key, checkpoint)]:
            del checkpoint[key]
        del checkpoint["optimizer_states"]
        checkpoint["ftrt"] = {
            "should_stop": trainer.should_stop,
            "zeroed_at": loop.zeroed_at,
            "width": loop.gatherer.width,
            "origin": loop.source.origin,
            "versions": self._strategy.writer.state_dict(),
            "savers": [
                {key: getattr(saver, key, None) for key in _LEFT_OUT_BY_MODEL_CHECKPOINT}
                for saver in self._savers
            ],
        }
        torch.save(checkpoint, buffer := io.BytesIO())
        return buffer.getvalue()

    def _heal(self, packed: bytes) -> None:
        step = self._trainer.global_step
        self._load(packed)
        if self._trainer.global_step != step:
            self._strategy.writer.rejoin()

    def _load(self, packed: bytes) -> None:
        trainer, loop, connector = self._trainer, self._loop, self._trainer._checkpoint_connector
        checkpoint: dict[str, Any] = {
            "state_dict": trainer.lightning_module.state_dict(),
            "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
        } | _unpack(packed)
        ours = checkpoint.pop("ftrt")
        trainer.should_stop = ours["should_stop"]
        loop.zeroed_at, loop.gatherer.width = ours["zeroed_at"], ours["width"]
        if ours["origin"] is not None:
            loop.source.seek(*ours["origin"])
        self._strategy.writer.load_state_dict(ours["versions"])
        for saver, state in zip(self._savers, ours["savers"], strict=False):
            vars(saver).update(state)
            if saver in self._strategy.savers_without_folder:
                theirs = checkpoint["callbacks"].get(saver.state_key, {})
                saver.dirpath = theirs.get("dirpath", saver.dirpath)

        connector._loaded_checkpoint = checkpoint
        try:
            trainer.lightning_module.on_load_checkpoint(checkpoint)
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_loops()
            connector.restore_lr_schedulers()
        finally:
            connector._loaded_checkpoint = {}
        self._load_epoch(checkpoint["loops"]["fit_loop"]["state_dict"]["ftrt"])
        self._settle()
        for timer in trainer.callbacks:
            if isinstance(timer, Timer):  # it has loaded the time so far, and would add its own
                timer.on_train_start(trainer, trainer.lightning_module)

    def catch_up(self, call_epoch_start: Callable[[], None]) -> None:
        """In mid-epoch, have `on_train_epoch_start` set what is in no checkpoint, and no more."""
        trainer = self._trainer
        if self.epoch_begun == trainer.current_epoch:
            return
        self.epoch_begun, packed = trainer.current_epoch, self._save()
        module = trainer.lightning_module
        own_hooks = is_overridden("on_train_epoch_start", module) or any(
            not callback.on_train_epoch_start.__module__.startswith("lightning.")
            for callback in trainer.callbacks
        )
        owners: list[Any] = [module, *trainer.optimizers] if own_hooks else []
        kept = [apply_to_collection(o.state_dict(), torch.Tensor, _host_copy) for o in owners]
        with self._strategy.rehearsing():
            call_epoch_start()
        for owner, state in zip(owners, kept, strict=True):
            owner.load_state_dict(state)
        self._load(packed)


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


def _unpack(packed: bytes) -> dict[str, Any]:
    try:
        checkpoint: dict[str, Any] = torch.load(io.BytesIO(packed), "cpu", weights_only=True)
    except pickle.UnpicklingError:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(packed))
        why = "save plain values, or allow these with torch.serialization.add_safe_globals"
        refuse(f"{', '.join(names)} in what a callback, a scheduler or a module saves", why)
    return checkpoint
