"""What is particular to a model that each rank holds whole: lasting buckets, and buffers."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ftrt._torch.nn import ModuleWalk, own_parameters
from ftrt.train.core.interface import Attempt, Tally
from ftrt.train.gradients import buckets, buffers
from ftrt.train.gradients.passes import Passes
from ftrt.train.gradients.reducer import Reducer


@dataclass(frozen=True)
class Options:
    cap_bytes: int
    quantize: bool
    as_views: bool
    sync_buffers: bool
    ignored: Collection[str]
    inner_group: dist.ProcessGroup | None
    """The ranks of this replica that hold the same model, if there are several."""


class DDPReducer(Reducer):
    has_no_sync = True
    advice = "run its last forward and backward pass outside no_sync()"

    def __init__(self, passes: Passes, module: nn.Module, options: Options) -> None:
        super().__init__(passes, module, [options.inner_group] if options.inner_group else [])
        self.quantize, self.as_views = options.quantize, options.as_views
        self.closed = False
        self._options, self._walk = options, ModuleWalk(module)
        self._signature: list[object] | None = None
        self._buckets: list[buckets.Bucket] = []
        self._buffers: list[buffers.Place] = []
        self._before: tuple[Attempt, buffers.Packed] | None = None
        """The buffers as that attempt found them."""
        self._broadcast = False
        """Whether the open share has replaced them by another replica's."""
        self._called = False
        """Whether the script calls the wrapper, and not only the module inside it."""
        self.refresh()

    def before_forward(self) -> Attempt | None:
        self._called = True
        attempt = super().before_forward()
        for bucket in self._buckets:
            bucket.replaced.clear()
        if self._buffers and attempt and (self._before is None or self._before[0] is not attempt):
            self._before = attempt, buffers.Packed(self._buffers)
        return attempt

    def between_attempts(self) -> None:
        if not self._called:
            self.refresh()

    def refresh(self) -> None:
        ignored, modules = self._options.ignored, self._walk()
        self._buffers = buffers.places(modules, ignored)
        found = {
            id(parameter): parameter
            for prefix, module in modules
            for name, parameter in own_parameters(module).items()
            if parameter is not None
            and parameter.requires_grad
            and not (ignored and f"{prefix}.{name}".lstrip(".") in ignored)
        }
        signature: list[object] = [
            (key, p.dtype, p.device, p.shape, p.stride()) for key, p in found.items()
        ]
        if signature == self._signature:
            return
        if self.quantize:
            from ftrt.comm.fp8.collectives import check_quantizable

            for dtype in set(map(buckets.dtype_of, found.values())):
                check_quantizable([torch.empty(0, dtype=dtype)], dist.ReduceOp.SUM)
        layouts = buckets.lay_out(list(found.values()), self._options.cap_bytes)
        self.weights.unhook()
        self.build(layouts, early=len(layouts), expected=0)
        sparse = _sparse_parameters([module for _, module in modules])
        self._buckets = [self.new_bucket(index, sparse) for index in range(len(layouts))]
        self._signature = signature

    def weigh(self, first: bool) -> None:
        batch = self.passes.batch
        self._broadcast = self._broadcast and not first
        if first and batch is not None and not self.has_gradients():
            self.weights.deferred = batch.usual
        self.weights.follow(batch)
        self.weights.hook(self.parameters)

    def filled(self, index: int, attempt: Attempt) -> buckets.Bucket:
        ranks = max(attempt.contributors, 1) * (self.groups[0].size() if self.groups else 1)
        # Dividing first saves a pass, and keeps fp16 from overflowing.
        self._buckets[index].fill(self.weights.pending / ranks, self.as_views)
        return self._buckets[index]

    def write_tally(self, tally: Tally, into: Tensor) -> None:
        tally.write(into)

    def add_up(self, attempt: Attempt, flat: Tensor, quantize: bool) -> None:
        if flat.is_complex():
            flat = torch.view_as_real(flat)
        for group in self.groups:  # also in a failed attempt: the other ranks are waiting
            dist.all_reduce(flat, group=group)
        super().add_up(attempt, flat, quantize)

    def finish(self, attempt: Attempt) -> None:
        """Buffers go now. Before the next forward pass, they would have to wait for the round."""
        if not (self._buffers and self._options.sync_buffers):
            self.wait()
            return
        packed, options = buffers.Packed(self._buffers), dist.BroadcastOptions()
        options.rootRank = attempt.allotment.first if attempt.allotment else 0
        try:
            for flat in packed.as_bytes():
                for group in self.groups:
                    dist.broadcast(flat, group=group, group_src=0)
                work = attempt.collective(lambda g, t=flat: g.broadcast([t], options), None)  # type: ignore[misc]
                self.works.append(work)
        finally:
            self.wait()
        if not attempt.failed:
            packed.unpack()
            self._broadcast = True

    def restore(self) -> None:
        super().restore()
        if self._broadcast:  # they may be garbage, or a suspect's
            self._undo_buffers()

    def discard(self) -> None:
        super().discard()
        self._undo_buffers()
        self._before = None

    def _undo_buffers(self) -> None:
        before, self._broadcast = self._before, False
        if before and before[0] is self.passes.runtime.attempt and not before[0].state_replaced:
            before[1].unpack()

    def close(self) -> None:
        super().close()
        self.closed, self._buckets, self._before = True, [], None

    def audited(self) -> Iterator[Tensor]:
        return self.module.parameters()


def _sparse_parameters(modules: list[nn.Module]) -> set[int]:
    """Those whose gradients are sparse. They travel as dense ones."""
    found: dict[bool, set[int]] = {True: set(), False: set()}
    for module in modules:
        sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        found[bool(sparse)].update(map(id, module.parameters(recurse=False)))
    return found[True] - found[False]
