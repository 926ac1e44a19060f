"""Gives each batch of a share its weight in the step's gradient."""

from collections.abc import Iterable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ftrt.train.core.interface import Batch, Number, times


class Weights:
    def __init__(self) -> None:
        self.deferred = 1.0
        """What the batches' weights leave out, so that most batches need no scaling."""
        self._rescale = 1.0
        self._divisor: Number | None = None
        """Known once the share's gradients have been reduced."""
        self._factor: Number = 1.0
        self._hooks: dict[int, RemovableHandle] = {}

    @property
    def normalised(self) -> bool:
        return self._divisor is not None

    @property
    def pending(self) -> float:
        """What the accumulated gradients have yet to be multiplied by."""
        return 1.0 if self.normalised else self.deferred * self._rescale

    def follow(self, batch: Batch | None) -> None:
        if batch is None:
            self.deferred, self._rescale, self._divisor, self._factor = 1.0, 1.0, None, 1.0
        else:
            # A further backward pass adds to finished gradients, so it must arrive finished.
            divisor = self.deferred if self._divisor is None else self._divisor / batch.rescale
            self._factor, self._rescale = batch.weight / divisor, batch.rescale
        if _is_one(self._factor):
            self.unhook()

    def hook(self, tensors: Iterable[Tensor]) -> None:
        """Multiply their gradients before they accumulate."""
        if not _is_one(self._factor):
            for tensor in tensors:
                if tensor.requires_grad and id(tensor) not in self._hooks:
                    self._hooks[id(tensor)] = tensor.register_hook(self._scale)

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def normalise(self, reduced: list[Tensor], divisor: Number) -> None:
        """Turn a share's first sums into means."""
        if self._divisor is None:
            self._divisor = divisor
            for flat in reduced if not _is_one(divisor) else ():
                flat.div_(divisor.to(flat.device) if isinstance(divisor, Tensor) else divisor)

    def reopen(self) -> None:
        """The gradients are this rank's own sums again."""
        self._divisor = None

    def _scale(self, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else times(gradient, self._factor)


def _is_one(number: Number) -> bool:
    return not isinstance(number, Tensor) and number == 1
