"""Makes what a module logs in training that of the job's batches, whoever ran them.

While a batch runs, its values are only noted. Once the step has committed, every replica applies
the notes of all batches in order, so padding and dropped steps leave no trace.
"""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.metric import jit_distributed_available
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

logger = logging.getLogger("ftrt")

Note = tuple[Any, ...]
"""One call of `self.log`: the value, its weight, and then the arguments in `_KEPT`."""
_KEPT = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "metric_attribute")
_NAMES_AT_ONCE = 200
"""Well within what `ftrt.evaluate` can carry."""


class Results(_ResultCollection):
    """Takes the place of the collection that `self.log` writes to in training."""

    def __init__(self, module: LightningModule) -> None:
        super().__init__(training=True)
        self._module = module
        self._notes: list[Note] | None = None
        self._loaded: set[str] = set()

    @contextlib.contextmanager
    def noting(self, batch: Any) -> Iterator[list[Note]]:
        self.batch, self.batch_size, self._notes = batch, None, []
        try:
            yield self._notes
        finally:
            self.batch = self.batch_size = self._notes = None

    @torch.compiler.disable
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        if self._notes is None:
            if (key := f"{fx}.{name}") in self._loaded:  # only this call has all of its arguments
                self._loaded.remove(key)
                sums = _sums(self.pop(key))
                super().log(fx, name, value, **options)
                vars(self[key]).update(sums)
            super().log(fx, name, value, **options)
            return
        reduction = getattr(options["reduce_fx"], "__name__", options["reduce_fx"]).lower()
        weight = options["batch_size"]
        if isinstance(value, Metric):
            value = value._forward_cache if options["on_step"] else None
        elif weight is None and options["on_epoch"] and reduction in ("mean", "avg"):
            weight = self.batch_size = self.batch_size or extract_batch_size(self.batch)
        options |= {"fx": fx, "name": name, "reduce_fx": reduction}
        weight = 1 if weight is None else weight
        self._notes.append((value, weight, *(options[key] for key in _KEPT)))

    def apply(self, note: Note) -> None:
        value, weight, fx, name, *_, attribute = note
        value = move_data_to_device(value, self._module.device)
        if attribute is not None:
            metric = self._module.get_submodule(attribute)
            metric._forward_cache, value = value, metric
        if (key := f"{fx}.{name}") in self:
            self.update_metrics(key, value, weight)
        else:  # sync_dist, with its default function, says that the ranks have nothing to add
            options = dict(zip(_KEPT, note[2:], strict=True))
            super().log(value=value, batch_size=weight, sync_dist=True, **options)

    def state_dict(self) -> list[Any]:
        """The epoch's sums so far."""
        state = []
        for result in self.values():
            meta = vars(result.meta) | {"reduce_fx": result.meta.reduce_fx.__name__}
            state.append(([meta[key] for key in _KEPT], _sums(result)))
        return state

    def load_state_dict(self, state: list[Any]) -> None:
        self.clear()
        for arguments, sums in state:
            self.apply((torch.zeros(()), 1, *arguments))
            vars(self[f"{arguments[0]}.{arguments[1]}"]).update(sums)
        self._loaded = set(self)


def _sums(result: Metric) -> dict[str, Any]:
    return {key: getattr(result, key) for key in (*result._defaults, "_forward_cache", "has_reset")}


class MetricStates:
    """The same for the module's torchmetrics."""

    def __init__(self, module: LightningModule) -> None:
        found = {n: m for n, m in module.named_modules() if isinstance(m, Metric)}
        self._shared = {n: m for n, m in found.items() if m._defaults and _can_add_up(m)}
        self._unwarned = {n: m for n, m in found.items() if not _can_add_up(m)}
        self._trained: set[str] = set()

    @contextlib.contextmanager
    def apart(self) -> Iterator[dict[str, Any]]:
        """Updates in here go into the dict, and not into the metrics."""
        kept = {name: _state(metric) for name, metric in self._shared.items()}
        counts = {name: metric.update_count for name, metric in self._unwarned.items()}
        for metric in self._shared.values():
            defaults = move_data_to_device(copy.deepcopy(metric._defaults), metric.device)
            _load(metric, (0, defaults))
        updates: dict[str, Any] = {}
        try:
            yield updates
        finally:
            for name, metric in self._shared.items():
                if metric.update_count:
                    updates[name] = _state(metric)
                _load(metric, kept[name])
        for name, count in counts.items():
            if self._unwarned[name].update_count != count:
                logger.warning(
                    "the state of the metric %s, a %s, cannot be added up over batches, so in "
                    "training it covers only the batches that this replica ran",
                    *(name, type(self._unwarned.pop(name)).__name__),
                )

    def apply(self, updates: dict[str, Any]) -> None:
        for name, (count, state) in updates.items():
            metric = self._shared[name]
            self._trained.add(name)
            sums = metric.metric_state
            for key, part in move_data_to_device(state, metric.device).items():
                if isinstance(held := sums[key], list):
                    held.extend(part)
                else:
                    sums[key] = _COMBINE[metric._reductions[key]](held, part)
            _load(metric, (metric.update_count + count, sums))
            _sync_ranks(metric, False)

    def sync_ranks(self, validating: bool) -> None:
        """In training each rank holds the job's sums, so `compute()` must not add the ranks up."""
        for name in self._trained:
            _sync_ranks(self._shared[name], validating)

    def state_dict(self) -> dict[str, Any]:
        return {name: _state(self._shared[name]) for name in self._trained}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trained = state.keys() & self._shared.keys()
        for name in self._trained:
            _load(self._shared[name], move_data_to_device(state[name], self._shared[name].device))
        self.sync_ranks(False)


def _sync_ranks(metric: Metric, wanted: bool) -> None:
    metric.distributed_available_fn = jit_distributed_available if wanted else _never


def _never() -> bool:
    return False


_COMBINE: dict[object, Callable[[Tensor, Tensor], Tensor]] = {
    dim_zero_sum: torch.add,
    dim_zero_max: torch.maximum,
    dim_zero_min: torch.minimum,
}


def _can_add_up(metric: Metric) -> bool:
    return all(
        metric._reductions[key] in ((dim_zero_cat, None) if isinstance(default, list) else _COMBINE)
        for key, default in metric._defaults.items()
    )


def _state(metric: Metric) -> tuple[int, dict[str, Any]]:
    return metric.update_count, metric.metric_state


def _load(metric: Metric, state: tuple[int, dict[str, Any]]) -> None:
    vars(metric).update(state[1], _update_count=state[0], _computed=None)


def agree_on_metrics(trainer: Trainer, agree: Callable[..., dict[str, Any]]) -> None:
    """Kernels may round differently in each replica, and callbacks must still decide alike."""
    own = {name: value for name, value in trainer.callback_metrics.items() if value.numel() == 1}
    names, agreed = sorted(own), {}
    for at in range(0, len(names), _NAMES_AT_ONCE):
        some = {name: own[name].item() for name in names[at : at + _NAMES_AT_ONCE]}
        for name, value in agree(some.copy).items():
            if name in own:
                agreed[name] = torch.full_like(own[name], value)
    trainer.callback_metrics.update(agreed)
    results = trainer._results
    assert results is not None
    for result in results.values():  # Lightning copies from these each time it is asked
        if result._computed is not None:
            result._computed = agreed.get(results._forked_name(result, False)[1], result._computed)
