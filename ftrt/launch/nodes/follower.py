"""Any node but the first: it starts and ends its ranks when node 0 says so."""

import signal
import time

from ftrt import _env, _marks
from ftrt.coord.messages import Refusal
from ftrt.coord.net.dealer import Dealer
from ftrt.errors import ConfigError, Refused
from ftrt.launch import console
from ftrt.launch.job import ATTEMPT_VARIABLES
from ftrt.launch.local import LocalReplicas
from ftrt.launch.nodes import messages
from ftrt.launch.signals import Signals
from ftrt.launch.supervisor import Attempt, Exit

PATIENCE_S = 600.0
"""How long node 0 may be away: a scheduler may start it late, or have to move it."""
_FAREWELL_MS = 1000


class Follower:
    def __init__(
        self,
        local: LocalReplicas,
        address: str,
        node: int,
        shape: str,
        signals: Signals,
        script: tuple[str, ...] = (),
    ) -> None:
        self._local, self._signals = local, signals
        self._arrival = messages.Arrive(node, shape, script)
        self._running: list[Attempt] = []
        self._started: set[Attempt] = set()
        self._verdict: tuple[int, str] | None = None
        self._stop_at: float | None = None
        self._stopped_by = 0
        self._dealer = Dealer(
            address, messages.OPTION, messages.ToFollower, self._arrive, self._obey, self._lose
        )
        signals.also_wake_on = lambda: self._dealer.descriptors

    def run(self) -> tuple[int, str]:
        """Node 0's status and last line. It leaves no process."""
        console.say(f"node {self._arrival.node} follows node 0 at {self._dealer.address}")
        try:
            return self._follow()
        finally:
            self._local.stop(signal.SIGKILL, lambda: True)
            self._signals.also_wake_on = list
            self._dealer.close(_FAREWELL_MS)

    def _follow(self) -> tuple[int, str]:
        dealer, signals = self._dealer, self._signals
        patience_s = _env.seconds("FTRT_CONNECT_TIMEOUT_SEC") or PATIENCE_S
        seen_at = time.monotonic()
        while True:
            if signals.received:
                self._begin_stopping(signals.received[0])
            now = time.monotonic()
            for exit in self._local.poll(self._running):
                self._report(exit)
            if signals.is_urgent() or now > (self._stop_at or now):
                self._cancel_all()
            dealer.poll(now)
            if self._verdict:
                return self._verdict
            if self._stop_at and not self._running and (signals.received or not dealer.connected):
                return 128 + self._stopped_by, f"stopped by {signal.Signals(self._stopped_by).name}"
            if dealer.refusal:
                raise Refused(f"cannot talk to node 0 at {dealer.address}: {dealer.refusal}")
            if dealer.connected:
                seen_at = now
            elif now - seen_at > patience_s:
                raise TimeoutError(
                    f"no answer from node 0 at {dealer.address} in {patience_s:g} s; start it, or "
                    f"check {messages.OPTION}"
                )
            signals.sleep(self._local.poll_interval_s)

    def _arrive(self) -> None:
        if self._stop_at is None:
            self._dealer.send(self._arrival)

    def _obey(self, order: messages.ToFollower | Refusal) -> None:
        match order:
            case messages.RollCall() if self._stop_at is None:
                self._dealer.send(messages.Present())
            case messages.Start():
                self._start(order)
            case messages.Abort() if order.attempt in self._running:
                self._local.abort(order.attempt)
            case messages.Cancel() if order.attempt in self._running:
                self._local.cancel(order.attempt)
                self._report(Exit.killed(order.attempt.replica))
            case messages.Stop():
                self._begin_stopping(order.signal)
            case messages.Close():
                self._verdict = order.status, order.last_line
            case Refusal():
                raise ConfigError(console.printable(order.reason))

    def _start(self, order: messages.Start) -> None:
        # Only these, so that whoever answers at that address cannot choose what the ranks load.
        known = (*ATTEMPT_VARIABLES, "MASTER_ADDR", "MASTER_PORT")
        variables = {name: value for name, value in order.variables.items() if name in known}
        self._running.append(order.attempt)
        self._forget_marks(order.attempt)
        place = self._local.start(order.attempt, variables)
        verb = "restarted" if order.attempt.number else "started"
        console.say(f"{verb} replica {order.attempt.replica} ({place})")

    def _forget_marks(self, attempt: Attempt) -> None:
        """A node 0 that has restarted numbers its attempts from 0 again."""
        if attempt in self._started:
            for file in self._local.folder.glob(f"{attempt.stem(self._local.folder).name}.*"):
                file.unlink()
        self._started.add(attempt)

    def _begin_stopping(self, number: int) -> None:
        if self._stop_at is None:
            self._stop_at, self._stopped_by = time.monotonic() + self._local.care.grace_s, number
            self._dealer.send(messages.Depart())
            self._local.pass_on(number)

    def _report(self, exit: Exit) -> None:
        (attempt,) = (attempt for attempt in self._running if attempt.replica == exit.replica)
        self._running.remove(attempt)
        marks = _marks.read(attempt.stem(self._local.folder))
        self._dealer.send(messages.Ended(attempt, exit.code, exit.how, marks))

    def _cancel_all(self) -> None:
        for attempt in list(self._running):
            self._obey(messages.Cancel(attempt))

    def _lose(self, silent: bool) -> None:
        if self._verdict is None:
            console.say("lost node 0; ending this node's ranks, and waiting for it to come back")
            self._cancel_all()
