"""Turns a script's DataLoader into a loader whose batches any replica can take."""

import os
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset

import ftrt
from ftrt.integrations.lightning.limits import refuse

_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor"),
)
_ENDLESS = 2**31


def check_loaders(given: list[Any]) -> DataLoader[Any]:
    if len(given) != 1:
        refuse("several training loaders", "join their datasets into one")
    loader = given[0]
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        why = "any replica must be able to load any batch. Use a plain DataLoader"
        refuse(f"a {type(loader).__name__} as the training loader", why)
    if isinstance(loader.dataset, IterableDataset):
        refuse("an IterableDataset", "any replica must be able to load any batch")
    return loader


def elastic(trainer: Trainer, given: DataLoader[Any]) -> ftrt.ElasticLoader:
    manager = trainer.strategy.manager
    options = {name: getattr(given, name) for name in _OPTIONS}
    sampler: Any = given.sampler
    dataset: Any = given.dataset
    batches = int(trainer.num_training_batches)
    shuffle = type(sampler) is RandomSampler
    plain = shuffle and not sampler.replacement and len(sampler) == len(dataset)
    if not (plain or type(sampler) is SequentialSampler) or given.batch_size is None:
        refuse("a sampler or batch_sampler of your own", "use batch_size= and shuffle=")
    if batches < len(given) and shuffle and not trainer.fast_dev_run:
        refuse("limit_train_batches with shuffle=True", "use a Subset")
    if batches < len(given):
        dataset = Subset(dataset, range(batches * given.batch_size))
    epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else _ENDLESS
    return ftrt.ElasticLoader(
        *(manager, dataset, given.batch_size, trainer.accumulate_grad_batches, epochs, shuffle),
        seed=int(os.environ.get("PL_GLOBAL_SEED", 0)),
        on_bad_batch=trainer.strategy.on_bad_batch,
        drop_last=given.drop_last,
        **options,
    )
