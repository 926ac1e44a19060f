"""What a trainer adds up over its batches, made to cover those of every replica."""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

import ftrt
from ftrt.integrations.transformers.base import replaced
from ftrt.integrations.transformers.data import Batch, Mark

Sums = dict[str, Any]

_SLOTS = 128
"""The replicas' tensors must be of one size, even if their names differ."""
_SUM, _COUNT, _TRL_TOKENS = "sum of ", "count of ", "TRL's tokens"


def _ungathered(value: torch.Tensor) -> Any:
    return torch.atleast_1d(value)


def _is_of_trl(trainer: Any) -> bool:
    """TRL's trainers keep a list for each metric, whose mean they log."""
    return isinstance(getattr(trainer, "_metrics", None), dict) and "train" in trainer._metrics


@contextlib.contextmanager
def collecting_metrics(trainer: Any, mode: str, gathered: bool = False) -> Iterator[Sums]:
    """Takes this rank's metrics away from a TRL trainer. `give_metrics` hands it the job's."""
    sums: Sums = {}
    if not _is_of_trl(trainer):
        yield sums
        return
    own: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    gather = trainer.accelerator.gather_for_metrics if gathered else _ungathered
    with (
        replaced(trainer, _metrics=own, _total_train_tokens=0),
        replaced(trainer.accelerator, gather_for_metrics=gather),
    ):
        yield sums
        if own[mode].pop("num_tokens", None):
            sums[_TRL_TOKENS] = trainer._total_train_tokens
    for name, values in own[mode].items():
        sums[_SUM + name], sums[_COUNT + name] = sum(values), len(values)


def give_metrics(trainer: Any, mode: str, sums: Sums) -> None:
    for name in [key.removeprefix(_SUM) for key in sums if key.startswith(_SUM)]:
        if count := round(sums[_COUNT + name]):
            trainer._metrics[mode][name] += [sums[_SUM + name] / count] * count
    if _TRL_TOKENS in sums:
        trainer._total_train_tokens += round(sums[_TRL_TOKENS])
        trainer._metrics[mode]["num_tokens"] = [trainer._total_train_tokens]


def save_metrics(trainer: Any) -> dict[str, Any] | None:
    if not _is_of_trl(trainer):
        return None
    tokens = getattr(trainer, "_total_train_tokens", 0)
    return {"unlogged": dict(trainer._metrics["train"]), "tokens": tokens}


def load_metrics(trainer: Any, saved: dict[str, Any] | None) -> None:
    if saved is not None:
        trainer._metrics["train"] = defaultdict(list, saved["unlogged"])
        trainer._total_train_tokens = saved["tokens"]


class StepCounts:
    def __init__(self, trainer: Any, reports: bool) -> None:
        self._trainer = trainer
        self.flops, self.tokens, self.reporters = 0.0, 0.0, float(reports)
        self.mark: Mark | None = None
        self.metrics: Sums = defaultdict(float)

    @contextlib.contextmanager
    def batch(self, batch: Batch, is_padding: bool) -> Iterator[None]:
        trainer, state, inputs = self._trainer, self._trainer.state, batch.inputs
        self.mark = self.mark if is_padding else batch.mark
        is_padding = is_padding or batch.is_filler
        if not is_padding:
            self.flops += trainer.floating_point_ops(inputs)
            with (
                replaced(state, num_input_tokens_seen=0),
                replaced(trainer.accelerator, gather=_ungathered),
            ):
                trainer._track_num_input_tokens(inputs)
                self.tokens += state.num_input_tokens_seen
        with collecting_metrics(trainer, "train") as metrics:
            yield
        for name, value in metrics.items():
            self.metrics[name] += 0 if is_padding else value

    def add_up(self, manager: "ftrt.Manager") -> None:
        """Over every rank of the job. The result holds only if the step commits."""
        accelerator, names = self._trainer.accelerator, sorted(self.metrics)
        checksum = zlib.crc32(repr(names).encode())
        mark = [1, *self.mark] if self.mark else [0] * 4
        own = [self.flops, self.tokens, self.reporters, *mark, 1, checksum]
        own += [self.metrics[name] for name in names]
        sums = torch.tensor((own + [0] * _SLOTS)[:_SLOTS], dtype=torch.float64)
        sums = sums.to(accelerator.device)
        if accelerator.num_processes > 1:
            torch.distributed.all_reduce(sums)
        manager.allreduce(sums, reduce_op=torch.distributed.ReduceOp.SUM).wait()
        self.flops, self.tokens, self.reporters, marks, *rest = sums.tolist()
        self.mark = Mark(*(round(value / marks) for value in rest[:3])) if marks else None
        ranks, checksums, *metrics = rest[3:]
        if checksums == ranks * checksum:  # or else each replica logs those of its own batches
            self.metrics.update(zip(names, metrics, strict=False))
