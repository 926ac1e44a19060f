"""This rank's part of a checkpoint: copied on the training thread, written in the background."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from ftrt.ckpt import codec
from ftrt.ckpt.disk.claim import Claim
from ftrt.ckpt.disk.directory import CheckpointDirectory
from ftrt.ckpt.disk.storage import Part, Source
from ftrt.ckpt.snapshot import reserve, snapshot
from ftrt.errors import describe
from ftrt.train.manager import Manager

logger = logging.getLogger("ftrt")

_SLOW_DISK_S = 1.0


class Writer:
    def __init__(
        self,
        manager: Manager,
        directory: CheckpointDirectory,
        claim: Claim | None,
        keep: int,
        allow_pickle: bool,
    ) -> None:
        """Only rank 0 has a `claim`."""
        self._manager, self._runtime = manager, manager.ftrt_runtime
        self._directory, self._claim = directory, claim
        self._keep, self._allow_pickle = keep, allow_pickle
        self._memory: codec.Encoded | None = None
        self._reserved = False
        self._unwritten: tuple[Part, str] | None = None
        self._thread: threading.Thread | None = None
        self._warned_slow = False
        self.writing_step = 0
        """That of the write in progress, if there is one."""
        self.failure: str | None = None
        """Why the latest snapshot was not taken or not written."""

    def reserve(self) -> None:
        """Get the memory for snapshots ahead of the first. It is kept until `release`."""

        def allocate() -> None:
            with suppress(RuntimeError):
                self._memory = self._memory or reserve(state)

        if not self._reserved:
            self._reserved = True
            with suppress(Exception), self._exported() as state:  # the snapshot reports it
                self._in_background(allocate)

    def release(self) -> None:
        self._memory, self._reserved = None, False

    def snapshot(self, source: Source) -> None:
        """In all ranks, since save hooks may hold collectives. `start` or `finish` writes it."""
        runtime, step = self._runtime, self._manager.current_step()
        self._await_earlier(step)
        self.failure, self._reserved = None, True
        # One that no other write has had, so that no part of an earlier try counts for this one.
        attempt = f"{runtime.key}-{runtime.ranks.gather(secrets.token_hex(6))[0]}"
        try:
            with self._exported() as state:
                self._memory = snapshot(state, self._memory)
        except Exception as error:
            self._fail(step, error)
            return
        source = replace(source, job=self._claim.stamp if self._claim else "")
        part = Part(self._memory, step, runtime.ranks.index, runtime.ranks.count, source)
        self._unwritten = part, attempt

    def start(self, allowed: Callable[[], bool] = lambda: True) -> None:
        """Write in the background, if `allowed()`, which may block."""
        if (unwritten := self._unwritten) is not None:
            self._unwritten = None
            self._in_background(lambda: self._write(*unwritten) if allowed() else None)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Whether the background has nothing left to do."""
        if self._thread is not None:
            self._thread.join(timeout_s)
        return self._thread is None or not self._thread.is_alive()

    def finish(self) -> None:
        """Write on this thread, since an interpreter that is exiting starts no other."""
        self.wait()
        unwritten, self._unwritten = self._unwritten, None
        if unwritten is not None:
            self._write(*unwritten)

    def _in_background(self, work: Callable[[], object]) -> None:
        earlier = self._thread

        def run() -> None:
            if earlier is not None:
                earlier.join()
            work()

        self._thread = threading.Thread(target=run, name="ftrt-disk", daemon=True)
        self._thread.start()

    def _await_earlier(self, step: int) -> None:
        if not self.wait(_SLOW_DISK_S) and not self._warned_slow:
            self._warned_slow = True
            logger.warning(
                "%s: step %d waits for the last checkpoint to reach %s; raise every=",
                *(self._runtime.name, step, self._directory.location),
            )
        self.wait()

    @contextmanager
    def _exported(self) -> Iterator[codec.Encoded]:
        registry = self._runtime.registry
        registry.begin_read(self._runtime.settings.timeout_s)
        try:
            state = {"manager": self._manager.state_dict(), "user": registry.save()}
            yield codec.encode(state, self._allow_pickle)
        finally:
            registry.end_read()

    def _write(self, part: Part, attempt: str) -> None:
        roster, self.writing_step = self._runtime.client.rank.roster, part.step
        saved = None
        try:
            if self._claim is not None:
                self._claim.confirm()
            if saved := self._directory.write(part, attempt, roster.keys if roster else None):
                logger.debug("%s: wrote the checkpoint of step %d", self._runtime.name, part.step)
                self._runtime.client.reporter.written(part.step)
                self._directory.prune(saved, part.source.tag, self._keep)
                self._directory.warn_if_not_finite(saved)
        except Exception as error:
            if saved is None:
                self._fail(part.step, error)
            else:
                logger.warning(
                    "%s: could not remove old checkpoints from %s: %s",
                    *(self._runtime.name, self._directory.location, describe(error)),
                )
        finally:
            self.writing_step = 0

    def _fail(self, step: int, error: BaseException) -> None:
        while not isinstance(error, OSError) and isinstance(error.__context__, OSError):
            error = error.__context__  # torch.save hides a full disk behind an error of its own
        self.failure = describe(error)
        name, location = self._runtime.name, self._directory.location
        logger.error(
            "%s: no checkpoint of step %d was written to %s: %s", name, step, location, self.failure
        )
        self._runtime.client.reporter.unwritten(
            step, f"{name}: no checkpoint of step {step} was written: {self.failure}"
        )
        self._runtime.telemetry.event("error", 0, step, error=f"no checkpoint: {self.failure}")
