"""The rounds of an attempt: what this rank says in each, and the heals between them."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from ftrt.coord.messages import Claim, Compute
from ftrt.train.core.attempt import Attempt
from ftrt.train.core.audit import fingerprint
from ftrt.train.core.client import Client
from ftrt.train.core.drain import Drainer
from ftrt.train.core.heal import Healer
from ftrt.train.core.structure import Structure

logger = logging.getLogger("ftrt")


class LoaderHooks(NamedTuple):
    claim: Callable[[], Claim | None] = lambda: None
    meanwhile: Callable[[], None] = lambda: None
    """Runs while a round is on the wire."""


NO_LOADER = LoaderHooks()


class Asker:
    def __init__(
        self,
        client: Client,
        healer: Healer,
        drainer: Drainer,
        structure: Structure,
        audited: Callable[[], list[Tensor]],
        audit_every: int,
    ) -> None:
        self._client, self._healer, self._drainer = client, healer, drainer
        self._structure, self._audited = structure, audited
        self._audit_every, self._extra_audit_step = audit_every, 0
        self.loader = NO_LOADER
        """Set while a loader asks for a share or a mend."""
        self._fingerprint: int | None = None
        """As the attempt began, if it is audited."""

    def request_audit(self) -> bool:
        self._extra_audit_step = self._client.rank.version.step
        return self._audit_every > 0

    def fingerprint(self) -> int | None:
        tensors = self._audited() if self._audit_every else None
        return fingerprint(tensors) if tensors else None

    def begin(
        self,
        moves: bool,
        shrink_only: bool,
        may_leave: bool,
        resume: Callable[[], None],
        deadline: float | None,
    ) -> None:
        """If state `moves`, this returns once the answer is to train, and otherwise at once."""
        client, healer = self._client, self._healer
        before = client.rank.version

        def ask() -> None:
            claim = self.loader.claim()
            if claim and claim.overlaps and not (moves and healer.can_overlap):
                claim = replace(claim, overlaps=False)
            healer.overlaps = claim is not None and claim.overlaps
            # A donor that computes while it serves could have torn what this replica has loaded.
            doubtful = claim is not None and client.rank.version is not before
            own = self._fingerprint = self.fingerprint() if doubtful or self._audits() else None
            if own is not None:
                self._structure.note_audit(client.rank.version.step)
            self._drainer.go_on(lambda: client.ask(moves, shrink_only, own, claim), may_leave)
            self.loader.meanwhile()

        if moves:
            healer.until_training(ask, resume, deadline)
            if isinstance(client.rank.answer, Compute) and self._fingerprint is None:
                self._fingerprint = self.fingerprint()
        else:
            healer.release()  # after a dropped step that overlapped a heal
            ask()

    def mend(self, attempt: Attempt) -> None:
        """End the attempt's turn with no commit, and await the answer for another."""
        client, overlapped = self._client, not attempt.grouped
        attempt.resign("some gradients are in doubt")
        cause = attempt.end_turn(stepped=False, all_skip=False, timeout_s=None)
        client.raise_if_ended()
        if not overlapped:
            logger.warning("%s: mending step %d: %s", client.name, client.rank.version.step, cause)
        with client.turning, client.link:
            client.ask(False, False, self._fingerprint, self.loader.claim())
        attempt.begin_turn(None)
        attempt.join()
        if attempt.fatal is not None:
            raise attempt.fatal
        self._healer.release()

    def _audits(self) -> bool:
        step, every = self._client.rank.version.step, self._audit_every
        return bool(every and step) and (step % every == 0 or step == self._extra_audit_step)
