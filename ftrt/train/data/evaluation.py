"""An evaluation that the replicas share, and whose result no failure changes."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ftrt import _args
from ftrt.ckpt import dtensor
from ftrt.errors import ConfigError
from ftrt.train.core.interface import MAX_PARTS, MAX_RESULT_LENGTH, runtime_of
from ftrt.train.data.plan import Plan
from ftrt.train.data.reader import Key, Reader, check_dataset, check_options
from ftrt.train.data.seeds import generators_kept, seed_generators

if TYPE_CHECKING:
    from ftrt.train.manager import Manager

Sums = dict[str, Tensor]


def evaluate(
    manager: "Manager",
    dataset: Any,
    batch_size: int,
    fn: Callable[[Any], Mapping[str, Any]],
    **loader_options: Any,
) -> dict[str, Any]:
    """The sums of the dicts that `fn` gives for the dataset's batches, the same in every rank.

    Call it between steps, in every rank. The other options are those of PyTorch's `DataLoader`.
    """
    runtime = runtime_of(manager, "evaluate")
    if not callable(fn):
        raise ConfigError(f"evaluate needs a function of a batch, not {type(fn).__name__}")
    check_dataset("evaluate", dataset)
    check_options("evaluate", loader_options)
    if loader_options.pop("shuffle", False) or loader_options.pop("drop_last", False):
        raise ConfigError("evaluate counts each sample once, and takes no shuffle or drop_last")
    if not (samples := len(dataset)):
        raise ConfigError("nothing to evaluate: the dataset has 0 samples")
    # With no wrapper to say which ranks take different data, all take the same.
    place, width = runtime.gradients.place if runtime.gradients else (0, 1)
    plan = Plan(samples, _args.whole("batch_size", batch_size, 1), width, False, 0, False)
    parts = min(plan.steps_per_epoch, MAX_PARTS)
    last = (samples - 1) // plan.batch_size

    def batches_of(part: int) -> list[int]:
        """This rank's. Those past the last are padding: a sharded model needs all of its ranks."""
        first, end = (plan.steps_per_epoch * edge // parts for edge in (part, part + 1))
        return [row * width + place for row in range(first, end)]

    def keys(dealt: list[int]) -> Iterator[Key]:
        for number in (min(number, last) for part in dealt for number in batches_of(part)):
            yield plan.indices(0, number), plan.random_seed("load", 0, number)

    def work(dealt: list[int]) -> list[Any]:
        batches, results = reader.read(lambda: keys(dealt)), []
        for part in dealt:
            sums: Sums = {}
            for number in batches_of(part):
                batch = next(batches)
                seed_generators(plan.random_seed("evaluate", number))
                given = _checked(fn(batch))
                if number <= last:
                    _add(sums, given)
            results.append([place, _as_lists(sums)])
        return results

    reader = Reader(dataset, loader_options, runtime.telemetry)
    try:
        with generators_kept(), torch.no_grad():
            text = f"evaluate() of {samples} samples in batches of {plan.batch_size}"
            results = runtime.interlude(text, fn, parts, work, _merge)
    finally:
        reader.close()
    total = _total([json.loads(result) for result in results])
    return {name: value if value.ndim else value.item() for name, value in total.items()}


def _checked(given: object) -> Sums:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"evaluate's fn must return a dict of named numbers, not {given!r:.80}")
    return {name: _widened(name, value) for name, value in given.items()}


def _widened(name: str, value: Any) -> Tensor:
    """As int64 or float64, on its own device, so that nobody waits for each batch."""
    try:
        if dtensor.is_dtensor(value):
            value = value.full_tensor()
        real = torch.as_tensor(value).is_floating_point()
        return torch.as_tensor(value, dtype=torch.float64 if real else torch.int64).clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"evaluate cannot add up {name!r}, a {type(value).__name__}") from error


def _add(sums: Sums, given: Sums) -> None:
    for name, value in given.items():
        if name in sums and sums[name].shape != value.shape:
            raise ValueError(
                f"evaluate cannot add up {name!r}, which has shape {list(sums[name].shape)} in one "
                f"batch and {list(value.shape)} in another: return its sum over the batch"
            )
        sums[name] = sums[name] + value if name in sums else value


def _as_lists(sums: Sums) -> dict[str, Any]:
    return {name: value.tolist() for name, value in sums.items()}


def _total(results: list[dict[str, Any]]) -> Sums:
    total: Sums = {}
    for result in results:
        _add(total, _checked(result))
    return total


def _merge(by_rank: list[Any]) -> str:
    """Ranks that took the same batches, as under tensor parallelism, count once."""
    by_place: dict[int, dict[str, Any]] = {}
    for place, sums in by_rank:
        by_place[place] = sums | by_place.get(place, {})
    text = json.dumps(_as_lists(_total(list(by_place.values()))), separators=(",", ":"))
    if len(text) > MAX_RESULT_LENGTH:
        raise ValueError(
            f"evaluate's sums take {len(text)} characters as JSON, and the limit is "
            f"{MAX_RESULT_LENGTH}: return fewer numbers"
        )
    return text
