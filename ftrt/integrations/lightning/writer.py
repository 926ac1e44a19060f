"""One replica at a time writes the logs, and another carries on if that one is lost."""

import csv
import functools
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.loggers.utilities import _log_hyperparams
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only

import ftrt
from ftrt.integrations.lightning.agreement import agree

Row = tuple[Logger, Mapping[str, float], int | None]


class Writer:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.active = False
        """Whether this replica writes."""
        self._steps = 0
        """That it has committed since it joined."""
        self._backlog: list[Row] = []
        """What the writer should have logged since it was last heard from."""
        self._numbered = [
            logger
            for logger in trainer.loggers
            if isinstance(logger, CSVLogger | TensorBoardLogger)
            and logger._version in (None, SLURMEnvironment.job_id())
        ]
        """Those that choose their folder, such as version_3, by the disk or by their Slurm job."""
        for logger in trainer.loggers:
            log = functools.partial(self._log, logger, logger.log_metrics)
            logger.log_metrics = log

    def elect_first(self, manager: ftrt.Manager, prepare: Callable[[], None]) -> None:
        """A replica that joins later is passed over by `once`, and a heal corrects its folders."""

        def begin() -> None:
            self._set(active=True)
            prepare()

        self._set(active=False)
        if self._numbered:
            found = agree(manager, lambda: {"versions": self.state_dict()})
            self.load_state_dict(found["versions"].tolist())
        manager.once(begin)

    def claim(self) -> tuple[bool, int]:
        """The greatest writes: the present writer, or else a replica whose backlog is whole."""
        return self.active, self._steps

    def after_step(self, chosen: bool) -> None:
        backlog, self._backlog, self._steps = self._backlog, [], self._steps + 1
        takes_over = chosen and not self.active
        self._set(chosen)
        if takes_over and self._trainer.global_rank == 0:
            self._take_over(backlog)

    def rejoin(self) -> None:
        """The job has gone on without this replica."""
        self._backlog, self._steps = [], 0
        self._set(active=False)

    def state_dict(self) -> list[int | str]:
        return [logger.version for logger in self._numbered]

    def load_state_dict(self, versions: list[int | str]) -> None:
        for logger, version in zip(self._numbered, versions, strict=False):
            if logger._version != version:
                logger._version, logger._experiment = version, None

    def _set(self, active: bool) -> None:
        self.active, rank = active, self._trainer.global_rank
        rank_zero_only.rank = rank if active else max(rank, 1)  # Lightning's loggers obey this

    def _log(
        self,
        logger: Logger,
        log: Callable[..., None],
        metrics: Mapping[str, float],
        step: int | None = None,
    ) -> None:
        if self.active:
            log(metrics, step)
        elif self._trainer.global_rank == 0:
            self._backlog.append((logger, dict(metrics), step))

    def _take_over(self, backlog: list[Row]) -> None:
        for logger in self._trainer.loggers:
            rows = [(metrics, step) for owner, metrics, step in backlog if owner is logger]
            if isinstance(logger, CSVLogger):
                logger._experiment = table = _ContinuedTable(logger.log_dir)
                rows = [row for row in rows if not table.holds(*row)]
            for metrics, step in rows:
                logger.log_metrics(metrics, step)
            logger.save()
        if self._trainer.enable_autolog_hparams:
            _log_hyperparams(self._trainer)


class _ContinuedTable(ExperimentWriter):
    """Lightning's own would begin by deleting metrics.csv."""

    def _check_log_dir_exists(self) -> None:
        self._written: set[tuple[str, frozenset[str]]] = set()
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                table = csv.DictReader(file)
                self.metrics_keys = list(table.fieldnames or ())
                self._written = {(row["step"], _filled(row)) for row in table}

    def holds(self, metrics: Mapping[str, float], step: int | None) -> bool:
        return (str(step), frozenset({*metrics, "step"})) in self._written


def _filled(row: dict[str, Any]) -> frozenset[str]:
    return frozenset(name for name, value in row.items() if value)
