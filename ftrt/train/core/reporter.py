"""Tells the lighthouse what operators watch: a step's means and samples, and the checkpoints."""

import contextlib
import time

from ftrt.coord.messages import MAX_CAUSE_LENGTH, MAX_NAME_LENGTH, Report
from ftrt.coord.net.link import Link
from ftrt.train.core.batch import Tally

STEP_EVERY_S = 0.5
CHECKPOINT_EVERY_S = 5.0
"""The last one, and a failure since, are told again, for a lighthouse that has restarted."""


class Reporter:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._unsent: tuple[int, Tally] | None = None
        self._written: tuple[int, float] | None = None
        self._failure: Report | None = None
        self._step_due_at = self._checkpoint_due_at = 0.0

    def committed(self, step: int, tally: Tally | None) -> None:
        """Only one rank of the job passes the tally."""
        self._unsent = None if tally is None else (step, tally)
        if tally is not None and time.monotonic() >= self._step_due_at:
            self.flush()
        if (self._written or self._failure) and time.monotonic() >= self._checkpoint_due_at:
            self._tell_of_checkpoints()

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, None
        if unsent is None:
            return
        (step, tally), means = unsent, {}
        if tally.total is not None and tally.total.is_cpu:  # never wait for a device
            with contextlib.suppress(RuntimeError):  # the script gets that from `share.means`
                means = tally.means()
        pairs = tuple((_sendable(name, MAX_NAME_LENGTH), mean) for name, mean in means.items())
        self._step_due_at = time.monotonic() + STEP_EVERY_S
        self._send(Report("step", step, tally.samples, pairs))

    def written(self, step: int) -> None:
        """From any thread of the rank that completed a checkpoint."""
        self._written, self._failure = (step, time.monotonic()), None
        self._tell_of_checkpoints()

    def unwritten(self, step: int, failure: str) -> None:
        """From any thread. The failure stands until there is a checkpoint of `step` or later."""
        if (earlier := self._failure) is None or step >= earlier.step:
            self._failure = Report("checkpoint", step, failure=_sendable(failure, MAX_CAUSE_LENGTH))
            self._tell_of_checkpoints()

    def resumed(self, step: int) -> None:
        self._send(Report("resume", step))

    def _tell_of_checkpoints(self) -> None:
        written, failure, now = self._written, self._failure, time.monotonic()
        self._checkpoint_due_at = now + CHECKPOINT_EVERY_S
        if written is not None:
            self._send(Report("checkpoint", written[0], age_s=now - written[1]))
        if failure is not None:
            self._send(failure)

    def _send(self, report: Report) -> None:
        with self._link as rank:
            rank.outbox.append(report)


def _sendable(text: str, longest: int) -> str:
    return text.encode(errors="replace").decode()[:longest]
