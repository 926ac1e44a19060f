"""One replica writes the Trainer's files, and a checkpoint appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch.distributed.fsdp import FSDPModule
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints, sort_checkpoints

from ftrt.integrations.transformers.base import InJob, replaced

EXTRAS_NAME = "ftrt_state.pt"
_JOB_NAME = "ftrt_job.txt"
_UNFINISHED, _BEING_READ = "_ftrt-saving-", "_ftrt-reading-"
"""Uploads to the Hub leave out names that start with an underscore."""


@contextlib.contextmanager
def newest_held(output_dir: str) -> Iterator[str | None]:
    """The job's newest checkpoint, as hard links: live replicas may rotate it away meanwhile."""
    rank = "-".join(os.environ.get(name, "0") for name in ("REPLICA_GROUP_ID", "RANK"))
    held = Path(output_dir, f"{_BEING_READ}{rank}")
    try:
        while (newest := _newest_of_this_job(output_dir)) is not None:
            shutil.rmtree(held, ignore_errors=True)
            try:
                readable = str(shutil.copytree(newest, held, copy_function=os.link))
            except OSError:  # it is being removed, or the file system has no hard links
                readable = newest
            if _newest_of_this_job(output_dir) == newest:
                break
        yield newest and readable
    finally:
        shutil.rmtree(held, ignore_errors=True)


def _newest_of_this_job(output_dir: str) -> str | None:
    if job := os.environ.get("FTRT_JOB"):
        for checkpoint in reversed(sort_checkpoints(output_dir)):
            try:
                if Path(checkpoint, _JOB_NAME).read_bytes() == os.fsencode(job):
                    return str(checkpoint)
            except FileNotFoundError:
                continue
    return None


class Saving(InJob):
    def _extras(self) -> dict[str, Any]:
        """What the stock checkpoint lacks, for a job to go on exactly."""
        raise NotImplementedError

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._once(super().save_model, *args, **kwargs)

    def save_state(self) -> None:
        self._once(super().save_state)

    def save_metrics(self, *args: Any, **kwargs: Any) -> None:
        self._once(super().save_metrics, *args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        self._once(super().create_model_card, *args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        return self._once(super().push_to_hub, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        state = self.state
        if best := state.best_global_step:  # here, since every replica must know it
            folder = self._checkpoint_of(best)
            if best == state.global_step or os.path.isdir(folder):
                state.best_model_checkpoint = folder
        self._once(self._write_checkpoint, model)

    def _checkpoint_of(self, step: int) -> str:
        return os.path.join(self.args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}")

    def _write_checkpoint(self, model: Any) -> None:
        args, state = self.args, self.state
        (token,) = broadcast_object_list([secrets.token_hex(8)])
        aside = os.path.join(args.output_dir, _UNFINISHED + token)
        with (
            replaced(self, _get_output_dir=lambda trial: aside),
            replaced(self, _push_from_checkpoint=lambda folder: None),
            replaced(state, best_model_checkpoint=state.best_model_checkpoint),
        ):
            super()._save_checkpoint(model, None)
        if args.world_size > 1:  # Accelerate's own barrier fails where the ranks share a GPU
            torch.distributed.barrier()
        final = self._checkpoint_of(state.global_step)
        if args.should_save:
            written = Path(aside, Path(final).name)
            state.save_to_json(written / TRAINER_STATE_NAME)  # with the best one's lasting path
            if not args.save_only_model:
                torch.save(self._extras(), written / EXTRAS_NAME)
                (written / _JOB_NAME).write_bytes(os.fsencode(os.environ.get("FTRT_JOB", "")))
            _publish(written, Path(final))
            for unfinished in Path(args.output_dir).glob(f"{_UNFINISHED}*"):
                shutil.rmtree(unfinished, ignore_errors=True)
        if args.push_to_hub:
            self._push_from_checkpoint(final)
        if args.should_save:
            best = state.best_model_checkpoint
            rotate_checkpoints(args.output_dir, args.save_total_limit, best, use_mtime=True)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.save_total_limit == 1 and self.state.best_model_checkpoint is not None:
            self._once(self._keep_only_the_best)  # or the replicas would race to do it
        return super()._finalize_training(*args, **kwargs)

    def _keep_only_the_best(self) -> None:
        for checkpoint in sort_checkpoints(self.args.output_dir) if self.args.should_save else ():
            if Path(checkpoint).name != Path(self.state.best_model_checkpoint).name:
                shutil.rmtree(checkpoint, ignore_errors=True)

    def _load_best_model(self) -> None:
        if not os.path.isdir(best := self.state.best_model_checkpoint):
            raise FileNotFoundError(
                f"load_best_model_at_end needs {best}, which this replica cannot see: all "
                "replicas must share output_dir"
            )
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # an evaluation leaves some whole, and those would not load
        super()._load_best_model()


def _publish(written: Path, final: Path) -> None:
    if not final.exists():
        written.rename(final)
        return
    # An earlier run wrote this step, or a writer that then died. Each file is replaced whole, and
    # until the last of them is, no job takes the folder for its own.
    files = sorted((path.name == _JOB_NAME, path) for path in written.rglob("*") if path.is_file())
    for _, path in files:
        target = final / path.relative_to(written)
        target.parent.mkdir(exist_ok=True, parents=True)
        path.replace(target)
