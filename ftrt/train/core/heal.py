"""Moving state between replicas: between steps, on the training thread."""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import Tensor

from ftrt._torch.autograd import version
from ftrt.ckpt import HTTPTransport, tree
from ftrt.ckpt.codec import UnsupportedState
from ftrt.coord.messages import Answer, Compute, Export, Receive, Resume, Roster, Send
from ftrt.errors import StateMismatch, describe
from ftrt.train.core import compare
from ftrt.train.core.client import Client
from ftrt.train.core.registry import Registry, scripts_part

logger = logging.getLogger("ftrt")

_KEYS_SHOWN = 3


def _unchanged(versions: list[tuple[Tensor, int]]) -> bool:
    return all(version(tensor) == before for tensor, before in versions)


class Healer:
    def __init__(
        self,
        client: Client,
        registry: Registry,
        after_load: Callable[[], None],
        updated: Callable[[], list[Tensor]],
    ) -> None:
        self._after_load, self._updated = after_load, updated
        self.can_overlap = isinstance(client.transport, HTTPTransport)
        """Whether it can serve state while the script computes a step."""
        self.overlaps = False
        """Whether the latest ask has offered to."""
        self._versions: list[tuple[Tensor, int]] = []
        """Of the tensors that it serves uncopied meanwhile."""
        self._client = client
        self._registry = registry
        self._timeout = timedelta(seconds=client.settings.timeout_s)
        self._exported: dict[str, Any] | None = None
        self._offered = False

    def until_training(
        self, ask: Callable[[], None], resume: Callable[[], None], deadline: float | None
    ) -> None:
        """Ask, and give or take state as told, until the answer is to train."""
        try:
            while True:
                ask()
                answer = self._client.await_answer(deadline)
                if self._client.rank.step_begins:
                    return
                self._act(answer)
                if isinstance(answer, Resume):
                    resume()
        except StateMismatch as error:
            self._client.give_up(error)
        finally:
            if isinstance(self._client.rank.answer, Compute):
                self._end_read()  # the offer stands until the next answer
            else:
                self.release()

    def _act(self, answer: Answer) -> None:
        if isinstance(answer, Send):
            self._send(answer)
            return
        self.release()
        if isinstance(answer, Export):
            self._export()
        elif isinstance(answer, Receive):
            profiled = self._client.telemetry.begin_range("ftrt::heal")
            try:
                self._receive(answer)
            finally:
                self._client.telemetry.end_range(profiled)

    def release(self) -> None:
        """The state may change from here on."""
        if self._offered:
            self._offered = False
            self._client.transport.disallow_checkpoint()
            if isinstance(self._client.transport, HTTPTransport):
                self._client.transport._forget_state()
            if not _unchanged(self._versions):
                self.can_overlap = False
                logger.warning(
                    "%s: the script changes parameters or optimizer state before the step's "
                    "update, so from now on this replica waits while it serves a joiner",
                    self._client.name,
                )
            self._versions = []
        self._end_read()

    def _end_read(self) -> None:
        if self._exported is not None:
            self._exported = None
            self._registry.end_read()

    def _export(self) -> None:
        client = self._client
        # Later the joiner finds that this state is not like its own, and the progress survives.
        if client.rank.version.step == 0:
            self._registry.require_state()
        try:
            self._registry.begin_read(client.settings.timeout_s)
            self._exported = {"batches_committed": client.batches_committed}
            self._exported["user"] = self._registry.save()
            self._exported["structure"] = self._registry.structure.save_for_heal()
            metadata = client.transport.metadata()
        except Exception as error:
            self.release()
            logger.error("%s: could not export its state", client.name, exc_info=True)
            client.fail("export", describe(error))
            return
        with client.link as rank:
            rank.exported(metadata)

    def _send(self, order: Send) -> None:
        client, roster = self._client, order.roster
        step = client.rank.version.step
        try:
            self._meet(roster)
            self._offered = True
            joiners = list(range(1, len(roster.keys)))
            if not (self.overlaps and isinstance(client.transport, HTTPTransport)):
                client.transport.send_checkpoint(joiners, step, self._exported, self._timeout)
            elif not self._versions:  # or else an earlier joiner's offer still stands
                live = self._updated()
                versions = [(tensor, version(tensor)) for tensor in live]
                client.transport._offer_while_training(
                    step, self._exported, self._timeout, live, lambda: _unchanged(versions)
                )
                self._versions = versions
        except Exception as error:
            self._failed(f"send its state to {', '.join(roster.names[1:])}", error)
            if isinstance(error, UnsupportedState) and step == 0:  # nothing to lose yet
                client.give_up(error)

    def _receive(self, order: Receive) -> None:
        client, registry, donor = self._client, self._registry, order.roster.names[0]
        registry.require_state()
        began, received_bytes = time.monotonic(), 0

        def progress(total_bytes: int) -> None:
            nonlocal received_bytes
            received_bytes = total_bytes
            client.link.progress += 1
            if order.in_place and client.rank.valid:
                with client.link as rank:
                    rank.overwriting()

        state: Any = None
        own = self.own_state()
        # Unless the others have waited, they are a step ahead, and nearly all differs.
        level = client.rank.valid and client.rank.version.identity == order.version.identity
        before = compare.leaves(scripts_part(own)) if order.failed_audit and level and own else {}
        try:
            self._meet(order.roster)
            into = {"user": own} if order.in_place and own is not None else None
            client.transport.prepare_receive(into, progress)
            metadata = order.metadata[client.settings.rank]
            state = client.transport.recv_checkpoint(0, metadata, order.version.step, self._timeout)
            registry.check_keys(state["user"])
        except StateMismatch:
            raise
        except UnsupportedState as error:
            client.give_up(error)
        except Exception as error:
            self._failed(f"heal from {donor}", error)
        # All ranks load or none: load hooks may hold collectives, and a staged copy must not
        # cost a replica its own progress.
        if client.vote(deadline=None).fault is not None:
            return
        try:
            self.load(state, own, donor)
            if order.failed_audit:
                self._name_differences(before, state, donor)
        except StateMismatch:
            raise
        except Exception as error:
            self._failed(f"load the state of {donor}", error)
            return
        with client.link as rank:
            rank.healed()
        seconds, step = time.monotonic() - began, order.version.step
        logger.info("%s: healed from %s at step %d in %.2f s", client.name, donor, step, seconds)
        client.telemetry.event("heal", order.roster.number, step, donor=donor)
        client.telemetry.record("heal_seconds", seconds)
        client.telemetry.record("heal_bytes", received_bytes)

    def _name_differences(
        self, before: dict[tree.Path, object], state: dict[str, Any], donor: str
    ) -> None:
        client, registry = self._client, self._registry
        theirs, after = (compare.leaves(scripts_part(s)) for s in (state["user"], registry.save()))
        unloaded, earlier = compare.differences(after, theirs), compare.differences(before, theirs)
        found = [
            *(f"{text}, which its load function does not restore" for text in unloaded.values()),
            *registry.structure.differences_at_audit(state["structure"]),
            *(text for path, text in earlier.items() if path not in unloaded),
        ]
        if found:
            more = f"; and {len(found) - _KEYS_SHOWN} more" if len(found) > _KEYS_SHOWN else ""
            listed = "; ".join(found[:_KEYS_SHOWN])
            client.audit_finding = f"it differed from {donor} in {listed}{more}"
            logger.warning("%s: it failed an audit, and %s", client.name, client.audit_finding)

    def own_state(self) -> dict[str, Any] | None:
        try:
            return self._registry.save()
        except Exception:  # some state cannot be saved before it has been loaded once
            logger.debug("%s: no own state to heal into", self._client.name, exc_info=True)
            return None

    def load(self, state: dict[str, Any], own: dict[str, Any] | None, donor: str) -> None:
        differences = tree.mismatches(state["user"], own)
        compare.warn_of_other_lengths(state["user"], own, self._client.name, donor)
        problem = f"the state of {donor} does not fit this replica"
        with self._client.link as rank:
            rank.overwriting()
        try:
            self._registry.load(state["user"])
        except Exception as error:
            if differences or "in loading state_dict" in str(error):
                raise StateMismatch(f"{problem}: {'; '.join(differences[:3]) or error}") from error
            raise
        # A load may resize a tensor, which is fine, or broadcast or cast into it, which is not.
        if differences and (left := tree.mismatches(state["user"], self._registry.save())):
            raise StateMismatch(f"{problem}: {'; '.join(left[:3])}")
        if "structure" in state:  # a checkpoint has none
            self._registry.structure.load_from_heal(state["structure"])
            if stale := self._registry.structure.load_options(state["structure"]):
                logger.warning(
                    "%s: the script's state functions did not carry the optimizer's options over "
                    "from %s, so they were repaired: %s. Have them call the optimizer's "
                    "state_dict() each time, and keep no copy of it",
                    *(self._client.name, donor, "; ".join(stale[:_KEYS_SHOWN])),
                )
        self._client.batches_committed = state["batches_committed"]
        self._after_load()

    def _meet(self, roster: Roster) -> None:
        if self._client.transport.uses_process_group:
            with self._client.link as rank:
                rank.group_replaced()
            self._client.meet(roster)

    def _failed(self, what: str, error: Exception) -> None:
        client = self._client
        client.fail("transfer", describe(error))
        cause = client.rank.fault.cause if client.rank.fault else describe(error)
        logger.warning("%s: could not %s: %s", client.name, what, cause)
        client.telemetry.event("error", 0, client.rank.version.step, error=cause)
