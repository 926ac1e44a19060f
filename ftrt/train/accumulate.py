"""How an ElasticLoader tells the wrapped models what to do with each batch's gradient."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.utils.hooks import RemovableHandle


@dataclass(frozen=True)
class Batch:
    weight: float
    """The step's gradient is the sum of weight * gradient over a rank's batches, averaged over all
    ranks of all contributors. It is 0 for a repeat that only pads a share."""
    usual: float
    """The weight of a full batch, the same everywhere. A wrapper may apply it once, when it
    reduces, so that most batches need no scaling of their own."""
    last: bool
    """Reduce across the replicas in this batch's backward pass, and in no other's."""


class Accumulation:
    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks = rank, ranks
        """This rank's place among those of its replica whose gradients are averaged."""
        self.batch: Batch | None = None
        """The one being trained on; None outside a share."""
        self.listeners: list[Callable[[Batch | None], None]] = []
        """Each wrapper adds one. It hears of every batch before the script does, then of None."""
        self.at_share_end: list[Callable[[], None]] = []
        """Called while `batch` is still the last one, to reduce if no backward pass did."""
        self.at_restart: list[Callable[[], None]] = []
        """Called when a share that did not commit is left, and its gradients are gone."""
        self.backwards = 0
        """Wrappers add to it in every backward pass, so that the loader can notice misuse."""

    def announce(self, batch: Batch | None) -> None:
        if batch is not None or self.batch is not None:
            self.batch = batch
            for listener in self.listeners:
                listener(batch)


def scale_gradients(tensors: Iterable[torch.Tensor], factor: float) -> list[RemovableHandle]:
    """Multiply each gradient before it accumulates, until the handles are removed."""

    def scale(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        return gradient * factor if factor else torch.zeros_like(gradient)  # 0 * inf is NaN

    return [] if factor == 1 else [t.register_hook(scale) for t in tensors if t.requires_grad]
