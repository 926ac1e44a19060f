"""LocalSGD: the replicas train apart, and average their parameters now and then."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ftrt import _args
from ftrt.ckpt.dtensor import local
from ftrt.train.local.average import Average
from ftrt.train.local.cycle import SyncCycle
from ftrt.train.local.parameters import SyncedParameters, require_plain_optimizer

if TYPE_CHECKING:
    from ftrt.train.manager import Manager

_BUCKET_BYTES = 32 * 2**20


class LocalSGD(SyncCycle):
    """Inside this context, every `sync_every`-th `optimizer.step()` averages the parameters.

    Each average is one step of the manager. If it fails, every replica keeps its own parameters.
    """

    def __init__(
        self, manager: "Manager", model: nn.Module, optimizer: Optimizer, sync_every: int
    ) -> None:
        require_plain_optimizer("optimizer", optimizer)
        period = _args.whole("sync_every", sync_every, 1)
        super().__init__(manager, SyncedParameters([model], optimizer), period)
        self._averaged_at: int | None = None

    def sync(self) -> None:
        """Average now, and count the optimizer's steps anew. Every replica must call it."""
        if not self._hooks:
            raise RuntimeError("call sync() inside `with LocalSGD(...)`")
        self._sync()

    def _contribution(self) -> Average:
        self._averaged_at = None
        shards = [local(parameter) for parameter in self._parameters.all]
        average = Average(shards, _BUCKET_BYTES)
        for tensor, shard in zip(average.tensors, shards, strict=True):
            tensor.copy_(shard)
        return average

    def _commit(self, step: int, averages: list[Tensor]) -> None:
        for parameter, average in zip(self._parameters.all, averages, strict=True):
            local(parameter).copy_(average)
        self._averaged_at = step + 1

    def _discard(self, step: int) -> None:
        pass

    def _audited(self) -> list[Tensor]:
        equal = self._averaged_at == self._manager.current_step() and self._inner_steps == 0
        return list(self._parameters.all) if equal else []

    def _save(self) -> dict[str, Any]:
        return super()._save() | {"averaged_at": self._averaged_at}

    def _load(self, state: dict[str, Any]) -> None:
        super()._load(state)
        self._averaged_at = state["averaged_at"]
