"""Gives each batch the weight that it has in a step of the stock Trainer.

That adds up the batches' losses, having told them the whole step's count of items and of batches.
No replica knows the first of those until the step is over. So a loss that divides by it is given
its own batch's count instead, and the share turns such means into the step's.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from transformers import set_seed

from ftrt.integrations.transformers import counts
from ftrt.integrations.transformers.base import replaced
from ftrt.integrations.transformers.data import Batch

logger = logging.getLogger("ftrt")

_BATCHES_TO_TRY = 100


def count_items(trainer: Any, inputs: Any) -> Any:
    return trainer.get_batch_samples(iter([inputs]), 1, trainer.args.device)[1]


def divides_by_items(trainer: Any, batches: Iterable[Any]) -> bool:
    """Found by trying, since many models accept `num_items_in_batch` and then ignore it."""
    declared = trainer.loss_is_scaled_for_ga
    is_passed = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
    if not (is_passed if declared is None else declared):
        return False
    for inputs in itertools.islice(batches, _BATCHES_TO_TRY):
        if (items := count_items(trainer, inputs)) is None:
            return False
        if not items:
            continue
        own, halved = (_loss(trainer, inputs, items * times) for times in (1, 2))
        ignores = bool(own != 0 and torch.isclose(own, halved, rtol=0.01, atol=0))
        if ignores and declared is None and trainer.args.gradient_accumulation_steps > 1:
            logger.warning(
                "the loss ignores num_items_in_batch, so a step's is the sum of its batches', as "
                "in the stock Trainer. For their mean, set trainer.loss_is_scaled_for_ga = False"
            )
        return not ignores
    return True


@torch.no_grad()
def _loss(trainer: Any, inputs: Any, items: Any) -> Any:
    set_seed(trainer.args.seed)
    trainer.model.eval()  # so that no running statistics change
    trainer.current_gradient_accumulation_steps = 1
    with counts.collecting_metrics(trainer, "eval"), trainer.compute_loss_context_manager():
        inputs = trainer._prepare_inputs(inputs)
        return trainer.compute_loss(trainer.model, inputs, num_items_in_batch=items).mean()


@contextlib.contextmanager
def weighed(trainer: Any, share: Any, batch: Batch, by_items: bool) -> Iterator[Any]:
    """Around a `training_step`, whose `num_items_in_batch` it gives."""
    items, backward = count_items(trainer, batch.inputs), trainer.accelerator.backward
    summed, recorded = 1 if by_items else batch.of_step, False
    trainer.current_gradient_accumulation_steps = summed
    share.weigh(0 if batch.is_filler else items if by_items and items is not None else 1)

    def record_and_backward(loss: torch.Tensor, **kwargs: Any) -> None:
        nonlocal recorded
        loss = loss * summed  # the share takes the mean
        if not recorded:
            recorded = True
            share.record(loss=loss)
        backward(loss, **kwargs)

    with replaced(trainer.accelerator, backward=record_and_backward):
        yield items
    if not recorded:
        raise RuntimeError("training_step must pass its loss to self.accelerator.backward")
