"""HSDP: FSDP2 within a replica, and a fault-tolerant average across replicas.

FSDP2's all-reduce hook is not used. Its buffer holds only the parameters that this replica used, so
replicas that use different layers would add up unrelated gradients, and it must finish before the
backward pass goes on. Our buckets follow from the model alone, and overlap the backward pass.
"""

import math
import weakref
import zlib
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ftrt._torch import autograd, fsdp
from ftrt._torch.nn import tensors_in, untraced
from ftrt.ckpt import dtensor
from ftrt.errors import ConfigError
from ftrt.train.core.interface import Attempt, Number, Tally, runtime_of
from ftrt.train.gradients import buckets
from ftrt.train.gradients.passes import Passes, passes_of
from ftrt.train.gradients.reducer import Reducer

if TYPE_CHECKING:
    from ftrt.train.manager import Manager

M = TypeVar("M", bound=nn.Module)

_BUCKET_BYTES = 25 * 2**20
_replicated: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def replicate(manager: "Manager", fsdp_model: M) -> M:
    """Average the model's gradients over the step's contributors in `backward()`, and return it.

    Call it in every rank, after `fully_shard` on a mesh that spans one replica only.
    """
    runtime = runtime_of(manager, "replicate")
    modules = fsdp.sharded_modules(fsdp_model) if isinstance(fsdp_model, nn.Module) else []
    if not (units := fsdp.groups_of(*modules)):
        raise ConfigError(
            "replicate needs a model that fully_shard has been applied to; wrap any other in "
            "ftrt.DistributedDataParallel"
        )
    if any(module in _replicated for module in modules):
        raise ConfigError("this model is replicated already")
    ranks = max(p.device_mesh.size() for p in fsdp.sharded_parameters(units))  # type: ignore[attr-defined]
    if ranks > runtime.settings.world_size:
        raise ConfigError(
            f"the model is sharded over {ranks} ranks, but the Manager's replica has "
            f"{runtime.settings.world_size}: the mesh must span one replica only, and the Manager "
            "needs its rank and world_size (or RANK and WORLD_SIZE)"
        )
    passes, mesh = passes_of(runtime), fsdp.data_parallel_mesh(units)
    place = mesh.mesh.flatten().tolist().index(mesh.get_rank()), mesh.size()
    passes.add(ShardReducer(passes, fsdp_model, modules, mesh), place, {})
    return fsdp_model


class ShardReducer(Reducer):
    """Averages one rank's gradient shards with the same rank of the other replicas."""

    advice = (
        "finish the share's last backward pass before step(). A pipeline schedule, which has FSDP2 "
        "reduce outside backward(), needs set_all_reduce_hook instead of replicate"
    )

    def __init__(self, passes: Passes, model: nn.Module, modules: list[Any], mesh: Any) -> None:
        super().__init__(passes, model, [g for g in mesh.get_all_groups() if g.size() > 1])
        self._modules, self._units = modules, fsdp.groups_of(*modules)
        self._device_type: str = mesh.device_type
        self._ignored: list[Tensor] = []
        self._signature: list[object] = []
        self._checked_roster: object = None
        self._in_fp16 = fsdp.uses_fp16(self._units)
        self._latest_turn: tuple[Tally, int] | None = None
        """The share, and the batch in it, whose weight the ranks last compared."""
        self._module_hooks = [
            model.register_forward_pre_hook(self._before_forward, prepend=True),
            model.register_forward_hook(self._after_forward),
            *(module.register_forward_pre_hook(self._after_gather) for module in modules),
        ]
        _replicated.update(modules)
        self.between_attempts()

    @untraced
    def _before_forward(self, *_: object) -> None:
        if torch.is_grad_enabled() and not autograd.in_backward():
            self.before_forward()

    @untraced
    def _after_gather(self, module: nn.Module, args: object) -> None:
        if self.passes.batch is not None:
            self.weights.hook(fsdp.gathered_parameters(fsdp.groups_of(module)))

    @untraced
    def _after_forward(self, module: nn.Module, args: object, output: object) -> None:
        # No gradient reaches a shard in a pass that only accumulates, and the loader counts those.
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._before_backward)

    def _before_backward(self, _: Tensor) -> None:
        self.passes.entered()
        if self._in_fp16 and (batch := self.passes.batch) is not None:
            # Only now has every rank's script had its chance to weigh the batch.
            turn = batch.tally, len(batch.tally.counts)
            if turn != self._latest_turn:
                self._latest_turn = turn
                self._defer_more(self._largest_in_replica(batch.weight / batch.usual))

    def _largest_in_replica(self, own: Number) -> float:
        value = torch.as_tensor(own).to(self.device(), torch.float32, copy=True).nan_to_num(0, 0)
        for group in self.groups:
            dist.all_reduce(value, dist.ReduceOp.MAX, group=group)
        return value.item()

    @torch.no_grad()
    def _defer_more(self, items_per_sample: float) -> None:
        """A weight of thousands of tokens would overflow fp16, so it waits for the buckets.

        The ranks add their gradients up before that, so they must all defer the same.
        """
        weights = self.weights
        if weights.normalised or items_per_sample <= weights.deferred:
            return
        deferred = 2.0 ** math.ceil(math.log2(items_per_sample))  # which rounds nothing
        held = [p.grad for p in self.parameters if p.grad is not None]
        held += fsdp.accumulated(self._units)
        if held and self._device_type != "cpu":
            torch.accelerator.synchronize()  # FSDP2's streams may still be adding to them
        for gradient in held:
            dtensor.local(gradient).mul_(weights.deferred / deferred)
        weights.deferred = deferred
        self.weigh(first=False)

    def between_attempts(self) -> None:
        """`to_empty()` and `load_state_dict(assign=True)` replace parameters."""
        fsdp.reshard(self._units)
        managed = set(map(id, fsdp.sharded_parameters(self._units)))
        self._ignored = [p for p in self.module.parameters() if id(p) not in managed]
        self.refresh()

    def refresh(self) -> None:
        sharded = [p for p in fsdp.sharded_parameters(self._units) if p.requires_grad]
        ignored = [p for p in self._ignored if p.requires_grad]
        signature: list[object] = [(id(p), p.dtype, p.device) for p in sharded + ignored]
        if signature != self._signature:
            self._signature, self._checked_roster = signature, None
            # FSDP2 calls a shard's hooks on the stream that reduced it, where the gradients of
            # ignored parameters are not ready, so those wait for the end.
            early = buckets.lay_out(sharded, _BUCKET_BYTES)
            self.build(early + buckets.lay_out(ignored, _BUCKET_BYTES), len(early), expected=1)

    def weigh(self, first: bool) -> None:
        """Weights differ between ranks, so they apply before the reduce-scatter."""
        self.weights.follow(self.passes.batch)
        self.weights.hook(fsdp.gathered_parameters(self._units) + self._ignored)

    def accelerator_of(self, parameter: Tensor) -> torch.device | None:
        """An offloaded shard lies on the CPU."""
        on_mesh = None if self._device_type == "cpu" else self.device()
        return super().accelerator_of(parameter) or on_mesh

    def filled(self, index: int, attempt: Attempt) -> buckets.Bucket:
        self._check_layout(attempt)
        bucket = self.new_bucket(index, set())  # anew, to take no memory while activations do
        bucket.fill(self.weights.pending / max(attempt.contributors, 1), as_views=False)
        return bucket

    def write_tally(self, tally: Tally, into: Tensor) -> None:
        """A bucket meets only the same rank of other replicas, so the ranks add theirs up first."""
        sums = into.to(self._device_type) if self.groups else into
        tally.write(sums)
        for group in self.groups:
            dist.all_reduce(sums, group=group)
        into.copy_(sums)

    def discard(self) -> None:
        super().discard()
        fsdp.drop_accumulated(self._units)

    def close(self) -> None:
        super().close()
        for hook in self._module_hooks:
            hook.remove()
        _replicated.difference_update(self._modules)

    def audited(self) -> list[Tensor]:
        return fsdp.sharded_parameters(self._units) + self._ignored

    def device(self) -> torch.device:
        return torch.device(self._device_type)

    def _check_layout(self, attempt: Attempt) -> None:
        """Once a quorum. A heal checks the same, but under init_sync=False there may be none."""
        if attempt.roster is self._checked_roster or attempt.failed:
            return
        self._checked_roster = attempt.roster
        layout = zlib.crc32(repr([_layout(parameter) for parameter in self.parameters]).encode())
        extremes = torch.tensor([layout, -layout], device=super().device())
        attempt.allreduce(extremes, dist.ReduceOp.MAX, False).wait()
        if not attempt.failed and extremes.tolist() != [layout, -layout]:
            self.passes.error = ConfigError(
                "replicas must have the same shape, but they differ in their trainable parameters, "
                f"meshes or placements. Here the first is {_layout(self.parameters[0])}"
            )
            attempt.report(self.passes.error)


def _layout(parameter: Tensor) -> str:
    text = f"{parameter.dtype} {list(parameter.shape)}"
    if (sharding := dtensor.describe(parameter)) is None:
        return text
    return f"{text}, placed {sharding.placements} on a mesh of shape {list(sharding.mesh_shape)}"
