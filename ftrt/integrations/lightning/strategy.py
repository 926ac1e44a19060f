"""The Strategy: where a Trainer meets the job."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import _sync_ddp_if_available
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ParallelStrategy, SingleDeviceStrategy
from torch import Tensor

import ftrt
from ftrt.integrations.lightning import limits
from ftrt.integrations.lightning.agreement import agree
from ftrt.integrations.lightning.loop import FitLoop
from ftrt.integrations.lightning.writer import Writer

_ONE_PROCESS: Any = SimpleNamespace(is_global_zero=True, strategy=SingleDeviceStrategy())
"""Stands in for the trainer in the one rank that writes."""


class _Company(Enum):
    ALONE = auto()
    """Other replicas need not be making the same calls, as at the start and in a share."""
    TOGETHER = auto()
    REHEARSING = auto()
    """This replica repeats calls that the others have made already."""


class _Replica(TorchElasticEnvironment):
    """Lightning's world is one replica, even in a Slurm job. With no launcher it has one rank."""

    def world_size(self) -> int:
        return int(os.environ.get("WORLD_SIZE") or 1)

    def global_rank(self) -> int:
        return int(os.environ.get("RANK") or 0)

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK") or 0)


class Strategy(ParallelStrategy):
    """Trains as one process with the same arguments would, on whichever replicas are alive.

    `on_bad_batch` is `ftrt.ElasticLoader`'s, and the other options are `ftrt.Manager`'s.
    """

    strategy_name = "ftrt"
    _launched_job_is_taken: ClassVar[bool] = False
    manager: ftrt.Manager
    """Exists from the `setup` hook on."""
    writer: Writer

    def __init__(
        self, *, on_bad_batch: Literal["raise", "skip"] = "raise", **manager_options: Any
    ) -> None:
        super().__init__(cluster_environment=_Replica())
        self.on_bad_batch, self._options = on_bad_batch, manager_options
        self._company = _Company.ALONE
        self._lent: dict[str, Any] | None = None
        self.savers_without_folder: list[ModelCheckpoint] = []

    # Starting and ending.

    def setup_environment(self) -> None:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if fitting := trainer.state.fn == "fit":
            limits.check_trainer(trainer)
            if isinstance(trainer.fit_loop, FitLoop):
                limits.refuse("a second fit", limits.ONE_FIT)
        super().setup_environment()
        if not hasattr(self, "manager"):
            self._join(trainer)
        if fitting:
            trainer.fit_loop = FitLoop(trainer.fit_loop, self)
            for callback in trainer.callbacks:
                if isinstance(callback, ModelCheckpoint):
                    self._share_files(callback)

    def _join(self, trainer: Trainer) -> None:
        devices, ranks = len(self.parallel_devices or ()), self.world_size
        if devices > ranks or trainer._accelerator_connector._num_nodes_flag > ranks:
            why = f"the launcher starts the ranks, and gave this replica {ranks}. Set devices="
            limits.refuse(f"devices={devices} or num_nodes", f"{why} or --nproc-per-replica")
        if os.environ.get("FTRT_LIGHTHOUSE") and "lighthouse_addr" not in self._options:
            if Strategy._launched_job_is_taken:
                limits.refuse("a second Strategy in one process", limits.ONE_FIT)
            Strategy._launched_job_is_taken = True
        if ranks > 1 and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(self.root_device))
        options = dict(self._options)
        if self.root_device.type == "cpu" and torch.accelerator.is_available():
            timeout = options.get("timeout", timedelta(seconds=60))
            options.setdefault("pg", ftrt.ProcessGroupGloo(timeout))
        self.manager, self.writer = ftrt.Manager(**options), Writer(trainer)
        # Lightning's handlers would stop in mid-step, or requeue a Slurm job that ftrt manages.
        trainer._signal_connector.register_signal_handlers = lambda: None
        self.writer.elect_first(self.manager, trainer._data_connector.prepare_data)

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if trainer.state.fn == "fit":
            limits.check_optimizer(self.optimizers[0])
            assert self.lightning_module is not None
            self.model = ftrt.DistributedDataParallel(self.manager, self.lightning_module)

    def on_exception(self, exception: BaseException) -> None:
        if hasattr(self, "manager"):
            self.manager.shutdown()

    def teardown(self) -> None:
        """The manager stays until the process ends, for what the script saves after `fit`."""
        self.model = self.lightning_module
        super().teardown()

    # What the replicas do as one.

    @contextlib.contextmanager
    def _in(self, company: _Company) -> Iterator[None]:
        before, self._company = self._company, company
        try:
            yield
        finally:
            self._company = before

    def together(self) -> contextlib.AbstractContextManager[None]:
        return self._in(_Company.TOGETHER)

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        return self._in(_Company.REHEARSING)

    def agree(self, find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        return agree(self.manager, find) if self._company is _Company.TOGETHER else find()

    def _decide(self, find: Callable[[], bool]) -> bool:
        return bool(self.agree(lambda: {"decision": find()})["decision"])

    def _once(self, write: Callable[[], object]) -> None:
        if self._company is not _Company.REHEARSING:
            self.manager.once(lambda: self.global_rank == 0 and write())

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0 and (not hasattr(self, "writer") or self.writer.active)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        self._once(
            lambda: self.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)
        )

    def remove_checkpoint(self, filepath: Any) -> None:
        self._once(lambda: self.checkpoint_io.remove_checkpoint(filepath))

    def _share_files(self, saver: ModelCheckpoint) -> None:
        """These two would rely on the writer of the logs, which may have just died."""

        def file_exists(filepath: str, trainer: Trainer) -> bool:
            return self._decide(lambda: saver._fs.exists(filepath))

        def link(trainer: Trainer, filepath: str, linkpath: str) -> None:
            self._once(lambda: ModelCheckpoint._link_checkpoint(_ONE_PROCESS, filepath, linkpath))

        vars(saver).update(file_exists=file_exists, _link_checkpoint=link)
        if saver.dirpath is None:
            self.savers_without_folder.append(saver)

    @contextlib.contextmanager
    def lending_weights(self) -> Iterator[dict[str, Any]]:
        """Gives the very dict that a checkpoint made meanwhile starts out with."""
        self._lent = super().lightning_module_state_dict()
        try:
            yield self._lent
        finally:
            self._lent = None

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return super().lightning_module_state_dict() if self._lent is None else self._lent

    # Within a replica, it is Lightning's DDP. Decisions are the job's.

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def barrier(self, name: str | None = None) -> None:
        if dist.is_initialized():
            dist.barrier()

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        is_tensor = isinstance(tensor, Tensor)
        return _sync_ddp_if_available(tensor, group, reduce_op) if is_tensor else tensor

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        held = [obj]
        if dist.is_initialized():
            dist.broadcast_object_list(held, src)
        return self._decide(lambda: held[0]) if isinstance(held[0], bool) else held[0]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        ours = super().reduce_boolean_decision(decision, all)
        return self._decide(lambda: ours)
