"""DiLoCo (arXiv 2311.08105) and Streaming DiLoCo (arXiv 2501.18512)."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ftrt import _args, _env, _limits
from ftrt.errors import ConfigError, StateMismatch
from ftrt.train.core.interface import optimizer_layout
from ftrt.train.local.average import Average
from ftrt.train.local.cycle import SyncCycle
from ftrt.train.local.fragment import Fragment
from ftrt.train.local.parameters import SyncedParameters, held_by, require_plain_optimizer

if TYPE_CHECKING:
    from ftrt.train.manager import Manager

_DEFAULT_BUCKET_MB = 32
_FRACTION = _limits.number("between 0 and 1", 0, 1)


class DiLoCo(SyncCycle):
    """Inside this context, `inner_optimizer.step()` also runs the outer steps that are due.

    The fragments take turns, one every `sync_every / len(model_fragments)` inner steps, and each
    turn is one step of the manager. docs/api.md describes the other arguments.
    """

    def __init__(
        self,
        manager: "Manager",
        model_fragments: Sequence[nn.Module],
        inner_optimizer: Optimizer,
        outer_optimizer: Optimizer | Sequence[Optimizer],
        sync_every: int,
        backup_device: torch.device | str | None = None,
        pin_memory: bool = True,
        use_bucketization: bool = False,
        bucket_cap_mb: float | None = None,
        should_quantize: bool = False,
        fragment_sync_delay: int = 0,
        fragment_update_alpha: float = 0.0,
    ) -> None:
        modules = _modules(model_fragments)
        fragment_sync_delay = _args.whole("fragment_sync_delay", fragment_sync_delay, 0)
        period = _period(sync_every, len(modules), fragment_sync_delay)
        self._alpha = _FRACTION.argument("fragment_update_alpha", fragment_update_alpha)
        self._quantize = should_quantize
        self._bucket_bytes = _bucket_bytes(use_bucketization, bucket_cap_mb)
        require_plain_optimizer("inner_optimizer", inner_optimizer)
        parameters = SyncedParameters(modules, inner_optimizer)
        outers = _outer_optimizers(outer_optimizer, parameters)
        self._outers = list({id(outer): outer for outer in outers}.values())
        if should_quantize:
            _require_quantizable(parameters)
        device = torch.device(backup_device or "cpu")
        self._fragments = [
            Fragment(own, outer, device, pin_memory)
            for own, outer in zip(parameters.by_module, outers, strict=True)
        ]
        self._begun = False
        super().__init__(manager, parameters, period, fragment_sync_delay)

    def __enter__(self) -> Self:
        if not self._begun:  # weights may have been loaded since the construction
            self._begun = True
            for fragment in self._fragments:
                fragment.save_global()
        return super().__enter__()

    def _fragment_at(self, step: int) -> Fragment:
        """Replicas that train together are at the same step, so they never differ on this."""
        return self._fragments[step % len(self._fragments)]

    def _contribution(self) -> Average:
        fragment = self._fragment_at(self._manager.current_step())
        average = Average(fragment.local_shards(), self._bucket_bytes, self._quantize)
        fragment.write_pseudo_gradients(average.tensors)
        return average

    def _commit(self, step: int, averages: list[Tensor]) -> None:
        self._fragment_at(step).outer_step(averages, self._alpha)

    def _discard(self, step: int) -> None:
        self._fragment_at(step).restore_global()

    def _audited(self) -> list[Tensor]:
        return [shard for fragment in self._fragments for shard in fragment.global_shards]

    def _save(self) -> dict[str, Any]:
        return super()._save() | {
            "global": [fragment.global_shards for fragment in self._fragments],
            "outer": [outer.state_dict() for outer in self._outers],
        }

    def _layout(self) -> Iterator[tuple[tuple[object, ...], Tensor]]:
        for fragment, parameters in enumerate(self._parameters.by_module):
            for number, parameter in enumerate(parameters):
                yield ("global", fragment, number), parameter
        for number, outer in enumerate(self._outers):
            yield from optimizer_layout(outer, "outer", number)

    def _load(self, state: dict[str, Any]) -> None:
        theirs = _layout(state["global"], len(state["outer"]))
        ours = _layout([fragment.global_shards for fragment in self._fragments], len(self._outers))
        if theirs != ours:
            raise StateMismatch(f"the job's DiLoCo has {theirs}, but this one has {ours}")
        super()._load(state)
        for fragment, shards in zip(self._fragments, state["global"], strict=True):
            for own, shard in zip(fragment.global_shards, shards, strict=True):
                own.copy_(shard)
        for outer, outer_state in zip(self._outers, state["outer"], strict=True):
            outer.load_state_dict(outer_state)
        self._begun = True


def _layout(fragments: Sequence[Sequence[Tensor]], outers: int) -> str:
    sizes = [len(shards) for shards in fragments]
    return f"fragments of {sizes} parameters and {outers} outer optimizer(s)"


def _modules(fragments: Sequence[nn.Module]) -> list[nn.Module]:
    listed = isinstance(fragments, list | tuple | nn.ModuleList)
    if not (listed and len(fragments) and all(isinstance(f, nn.Module) for f in fragments)):
        raise ConfigError("model_fragments must be a list of modules; for plain DiLoCo, [model]")
    return list(fragments)


def _period(sync_every: int, fragments: int, delay: int) -> int:
    period, rest = divmod(_args.whole("sync_every", sync_every, 1), fragments)
    if rest:
        raise ConfigError(
            f"sync_every={sync_every} must be a multiple of the {fragments} fragments, which take "
            f"turns: use {(period + 1) * fragments}, or another number of fragments"
        )
    if delay >= period:
        raise ConfigError(
            f"fragment_sync_delay={delay} must be less than the {period} inner steps between two "
            f"syncs: lower it, or raise sync_every to {(delay + 1) * fragments} or more"
        )
    return period


def _bucket_bytes(use_bucketization: bool, cap_mb: float | None) -> int:
    cap_mb = _DEFAULT_BUCKET_MB if cap_mb is None else cap_mb
    cap_mb = _limits.MEGABYTES.argument("bucket_cap_mb", cap_mb)
    return int(cap_mb * 2**20) if _env.flag("FTRT_USE_BUCKETIZATION") or use_bucketization else 0


def _outer_optimizers(
    given: Optimizer | Sequence[Optimizer], parameters: SyncedParameters
) -> list[Optimizer]:
    """One for each fragment."""
    count = len(parameters.by_module)
    outers: list[Any] = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(outers) != count:
        raise ConfigError(
            f"there are {len(outers)} outer optimizers for {count} fragments: pass a list with "
            "one for each fragment, or a single optimizer for all"
        )
    for index, (outer, own) in enumerate(zip(outers, parameters.by_module, strict=True)):
        require_plain_optimizer("outer_optimizer", outer)
        if outer is parameters.optimizer:
            raise ConfigError("outer_optimizer is inner_optimizer: make a second optimizer for it")
        held = {id(parameter) for parameter in held_by(outer)}
        if missing := [parameters.names[id(p)] for p in own if id(p) not in held]:
            raise ConfigError(
                f"the outer optimizer of fragment {index} does not hold its parameter "
                f"{missing[0]!r}: build it from that fragment's parameters()"
            )
    return outers


def _require_quantizable(parameters: SyncedParameters) -> None:
    from ftrt.kernels.format import DTYPES

    for parameter in parameters.all:
        if parameter.dtype not in DTYPES:
            raise ConfigError(
                f"should_quantize cannot send {parameters.names[id(parameter)]!r}, which is "
                f"{parameter.dtype}: turn it off, or use float32, bfloat16 or float16"
            )
