"""Loading the newest sound checkpoint, the same one in all ranks of a replica."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ftrt.ckpt import codec
from ftrt.ckpt.disk.claim import Claim
from ftrt.ckpt.disk.directory import CheckpointDirectory, Saved
from ftrt.ckpt.disk.resume import Resumption
from ftrt.ckpt.disk.shard import Damaged
from ftrt.ckpt.manifest import BadStream
from ftrt.errors import ConfigError, RuntimeTimeoutError
from ftrt.train.manager import Manager

logger = logging.getLogger("ftrt")

_NAMES_SHOWN = 3


class Resumer:
    def __init__(
        self,
        manager: Manager,
        directory: CheckpointDirectory,
        claim: Claim | None,
        allow_pickle: bool,
    ) -> None:
        """Only rank 0 has a `claim`."""
        self._manager, self._runtime = manager, manager.ftrt_runtime
        self._directory, self._claim, self._allow_pickle = directory, claim, allow_pickle
        self._damages: list[str] = []

    def resume(self) -> bool:
        """Whether it loaded one. It raises if a checkpoint that may be sound cannot be read."""
        runtime = self._runtime
        runtime.registry.require_state()
        own = runtime.healer.own_state()
        codec.encode(own, self._allow_pickle)  # fail now, not at the first checkpoint
        self._meet()
        candidates, damaged = self._candidates(), False
        while found := runtime.ranks.gather(next(candidates, None))[0]:
            saved = Saved(*found)
            if self._load(saved, own):
                return True
            if saved in self._directory.checkpoints():  # or a running job has pruned it
                damaged = True
                logger.warning(
                    "%s: skipping the damaged checkpoint %s (%s)",
                    *(runtime.name, self._directory.storage.where(saved.name), self._damages[0]),
                )
        if damaged:
            logger.warning(
                "%s: every checkpoint in %s is damaged, so it starts at step %d",
                *(runtime.name, self._directory.location, self._manager.current_step()),
            )
        return False

    def _meet(self) -> None:
        """Only this wait times out: later a rank may be reading, and a dead one ends the wait."""
        limit_s = self._runtime.settings.connect_timeout_s
        try:
            self._runtime.ranks.gather(None, timeout_s=limit_s)
        except TimeoutError:
            raise RuntimeTimeoutError(
                f"not all ranks began to resume within {limit_s:g} s (connect_timeout): "
                "every rank of a replica must make a Checkpointer"
            ) from None

    def _candidates(self) -> Iterator[Saved]:
        if self._claim is None:
            return
        trained = self._claim.trained_step()
        for saved in self._directory.newest_first():
            if saved.step <= self._manager.current_step():
                return
            # Another job may have used the directory while this one was frozen or cut off.
            with suppress(Damaged):
                is_ahead = trained is not None and saved.step > trained
                if is_ahead and self._directory.source(saved).job != self._claim.stamp:
                    logger.warning(
                        "%s: skipping %s, which another job wrote while this one was running",
                        *(self._runtime.name, self._directory.storage.where(saved.name)),
                    )
                    continue
            yield saved

    def _load(self, saved: Saved, own: dict[str, Any] | None) -> bool:
        """All ranks load it, or none does. Every byte is checked before any is overwritten."""
        runtime, where = self._runtime, self._directory.storage.where(saved.name)
        ranks, registry = runtime.ranks, runtime.registry
        layout = {("user", *place): like for place, like in registry.layout().items()}
        into = {"user": registry.with_frozen(own)}
        with ExitStack() as stack:
            with self._in_all_ranks():
                checkpoint = stack.enter_context(self._directory.open(saved))
                plan = Resumption(checkpoint, ranks.index, ranks.count, into, layout)
            if self._damages:
                return False
            with runtime.client.link as rank:
                rank.overwriting()
            with self._in_all_ranks():
                try:
                    state = plan.load(self._allow_pickle)
                except BadStream as error:
                    raise ConfigError(f"cannot load {where}: {error}") from None
            if self._damages:
                return False
        counts, registry.resharding = state["manager"], plan.resharded
        try:
            runtime.healer.load(counts | {"user": state["user"]}, own, where)
        finally:
            registry.resharding = False
        self._manager.load_state_dict(counts)
        if ranks.index == 0:
            logger.warning("%s: resumed from %s at step %d", runtime.name, where, saved.step)
            runtime.client.reporter.resumed(saved.step)
            self._warn_of_flaws(saved, plan.per_rank)
        return True

    @contextmanager
    def _in_all_ranks(self) -> Iterator[None]:
        damage, ranks = None, self._runtime.ranks
        try:
            yield
        except Damaged as error:
            damage = f"rank {ranks.index}: {error}"
        self._damages = list(filter(None, ranks.gather(damage)))

    def _warn_of_flaws(self, saved: Saved, per_rank: list[str]) -> None:
        if per_rank:
            logger.warning(
                "%s: the ranks that wrote the checkpoint each had their own value of %d unsharded "
                "tensors, and rank i takes that of rank i modulo their number: %s",
                *(self._runtime.name, len(per_rank), ", ".join(per_rank[:_NAMES_SHOWN])),
            )
        with suppress(Damaged):
            self._directory.warn_if_not_finite(saved)
