"""Node 0: it runs its own ranks, and has the other nodes do the same with theirs."""

import difflib
import shlex
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ftrt import _marks, _net
from ftrt.coord.machines.members import Peer
from ftrt.coord.messages import Message, Refusal
from ftrt.coord.net.router import Router
from ftrt.errors import ConfigError
from ftrt.launch import console
from ftrt.launch.local import LocalReplicas, reserve_port
from ftrt.launch.nodes import messages
from ftrt.launch.nodes.messages import OPTION
from ftrt.launch.signals import Signals
from ftrt.launch.supervisor import Attempt, Exit

_FAREWELL_S = 5.0


def host_of(master_address: str) -> str:
    """The address at which the other nodes reach this one."""
    host, _ = _net.split_address(master_address, OPTION)
    if _net.is_wildcard(ip := _net.resolve(host, OPTION)):
        raise ConfigError(f"{OPTION} must be node 0's own address, not {host}")
    if not _net.is_own_name(host, OPTION):
        return ip
    if outward := _net.outward_host():
        return outward
    raise ConfigError(f"{OPTION}: {_net.shut_in(host)}; give an IP address that they can")


def _script_difference(node: int, theirs: tuple[str, ...], ours: tuple[str, ...]) -> str:
    parts = []
    matcher = difflib.SequenceMatcher(None, theirs, ours, autojunk=False)
    for change, start, end, our_start, our_end in matcher.get_opcodes():
        if change == "equal":
            continue
        flag = change == "replace" and start > 0 and theirs[start - 1].startswith("-")
        there, here = theirs[start - flag : end], ours[our_start - flag : our_end]
        parts.append(f"{_quoted(there)} where node 0 has {_quoted(here)}")
    found = f"node {node} runs the script with other arguments: {', and '.join(parts)}"
    return console.printable(found)


def _quoted(words: tuple[str, ...]) -> str:
    return f"`{shlex.join(words)}`" if words else "nothing"


@dataclass
class _Spread:
    """An attempt on all its nodes."""

    attempt: Attempt
    variables: dict[str, str]
    store_port: socket.socket | None = None
    """None while it waits for a node to arrive."""
    running_on: set[int] = field(default_factory=set)
    failure: Exit | None = None


class Head:
    def __init__(
        self,
        local: LocalReplicas,
        address: str,
        nodes: int,
        shape: str,
        signals: Signals,
        script: tuple[str, ...] = (),
    ) -> None:
        self.poll_interval_s, self.care = local.poll_interval_s, local.care
        self.folder = local.folder
        self._local, self._nodes, self._shape, self._signals = local, nodes, shape, signals
        self._host, self._script = host_of(address), script
        self._peers: dict[int, Peer] = {}
        self._rivals: dict[Peer, messages.Arrive] = {}
        """Launchers whose place is taken. They wait until its holder answers, or is lost."""
        self._departing: set[int] = set()
        self._spreads: dict[int, _Spread] = {}
        name, port = _net.split_address(address, OPTION)
        bind = "0.0.0.0" if _net.is_own_name(name, OPTION) else self._host
        self._router = Router(
            bind, port, OPTION, messages.ToHead, messages.SILENCE_S, self._hear, self._lose
        )
        signals.also_wake_on = lambda: self._router.descriptors

    def start(self, attempt: Attempt, variables: dict[str, str]) -> str:
        spread = self._spreads[attempt.replica] = _Spread(attempt, variables)
        if missing := self.missing():
            return f"not yet: waiting for node {', '.join(map(str, missing))}"
        return self._launch(spread)

    def poll(self, attempts: list[Attempt]) -> list[Exit]:
        self._pump()
        here = [spread.attempt for spread in self._spreads.values() if 0 in spread.running_on]
        for exit in self._local.poll(here):
            self._ended(self._spreads[exit.replica], 0, exit)
        exits = []
        for attempt in attempts:
            spread = self._spreads[attempt.replica]
            if spread.store_port is None:
                if not self.missing():
                    console.say(f"replica {attempt.replica} has its nodes ({self._launch(spread)})")
            elif not spread.running_on:
                exits.append(self._conclude(spread))
        self._pump()
        return exits

    def is_idle(self, attempt: Attempt) -> bool:
        spread = self._spreads[attempt.replica]
        return spread.store_port is None or (
            0 in spread.running_on and self._local.is_idle(attempt)
        )

    def abort(self, attempt: Attempt) -> None:
        spread = self._spreads[attempt.replica]
        self._tell(spread.running_on, messages.Abort(attempt))
        if 0 in spread.running_on:
            self._local.abort(attempt)

    def cancel(self, attempt: Attempt) -> None:
        spread = self._spreads[attempt.replica]
        self._ended(spread, None, Exit.killed(attempt.replica))
        self._conclude(spread)

    def stop(self, number: int, hurry: Callable[[], bool]) -> list[Exit]:
        deadline = time.monotonic() + self.care.grace_s
        self._departing = set(range(self._nodes))  # so that nothing more starts
        self._tell(set(self._peers), messages.Stop(number))
        self._local.pass_on(number)
        exits: list[Exit] = []
        while time.monotonic() < deadline and not hurry():
            exits += self.poll([spread.attempt for spread in self._spreads.values()])
            if not any(spread.running_on for spread in self._spreads.values()):
                break
            self._signals.sleep(0.05)
        for spread in list(self._spreads.values()):
            if spread.running_on or spread.store_port is None:
                self._ended(spread, None, Exit.killed(spread.attempt.replica))
            exits.append(self._conclude(spread))
        return exits

    def close(self, status: int, last_line: str) -> None:
        """The other nodes end with the same status."""
        for rival in self._rivals:
            self._router.send(rival, messages.Close(status, last_line))
        self._tell(set(self._peers), messages.Close(status, last_line))
        deadline = time.monotonic() + _FAREWELL_S
        while self._peers and time.monotonic() < deadline:
            self._pump()
            self._signals.sleep(0.02)
        self._signals.also_wake_on = list
        self._router.close()

    def missing(self) -> list[int]:
        return [
            n for n in range(self._nodes) if n in self._departing or (n and n not in self._peers)
        ]

    def _launch(self, spread: _Spread) -> str:
        spread.store_port, variables = reserve_port(self._host)
        variables |= spread.variables
        spread.running_on = set(range(self._nodes))
        self._tell(spread.running_on, messages.Start(spread.attempt, variables))
        return self._local.start(spread.attempt, variables)

    def _ended(self, spread: _Spread, node: int | None, exit: Exit) -> None:
        """The first failure ends the ranks everywhere, and is the one that is reported."""
        spread.running_on -= {node}
        if exit.code != 0 and spread.failure is None:
            spread.failure = exit
            self._tell(spread.running_on, messages.Cancel(spread.attempt))
            if 0 in spread.running_on:
                spread.running_on.remove(0)
                self._local.cancel(spread.attempt)

    def _conclude(self, spread: _Spread) -> Exit:
        replica = spread.attempt.replica
        del self._spreads[replica]
        if spread.store_port is not None:
            spread.store_port.close()
        exit = spread.failure or Exit(replica, 0, console.describe_exit(0))
        return exit.with_marks(_marks.read(spread.attempt.stem(self.folder)))

    def _tell(self, nodes: set[int], message: Message) -> None:
        for node in nodes & self._peers.keys():
            self._router.send(self._peers[node], message)
        self._signals.wake()  # a send can swallow the socket's own wake-up

    def _pump(self) -> None:
        if self._router.poll(time.monotonic()):
            self._signals.wake()

    def _node_of(self, peer: Peer) -> int | None:
        return next((node for node, known in self._peers.items() if known == peer), None)

    def _hear(self, peer: Peer, message: messages.ToHead) -> None:
        if isinstance(message, messages.Arrive):
            self._admit(peer, message)
        elif (node := self._node_of(peer)) is None:
            return
        elif isinstance(message, messages.Present):
            for rival in self._rivals_for(node):
                del self._rivals[rival]
                taken = f"another launcher has --node-rank {node}, and is alive: stop it first"
                self._router.send(rival, Refusal(taken))
        elif isinstance(message, messages.Depart):
            self._departing.add(node)
        elif (spread := self._spreads.get(message.attempt.replica)) and (
            spread.attempt == message.attempt
        ):
            for mark in message.marks:
                _marks.put_for(spread.attempt.stem(self.folder), mark)
            self._ended(spread, node, Exit(spread.attempt.replica, message.code, message.how))

    def _admit(self, peer: Peer, arrival: messages.Arrive) -> None:
        if arrival.shape != self._shape or not 0 < arrival.node < self._nodes:
            self._router.send(peer, Refusal(f"node 0 has {self._shape}, not {arrival.shape}"))
            return
        if arrival.node in self._peers:  # its machine may be frozen, or have rebooted
            console.say(
                f"a second launcher has come as node {arrival.node}; the first stays if it answers"
            )
            self._rivals[peer] = arrival
            self._tell({arrival.node}, messages.RollCall())
            return
        if arrival.script != self._script:
            console.say(
                f"warning: {_script_difference(arrival.node, arrival.script, self._script)}"
            )
        self._peers[arrival.node] = peer
        self._departing.discard(arrival.node)

    def _rivals_for(self, node: int) -> list[Peer]:
        return [peer for peer, arrival in self._rivals.items() if arrival.node == node]

    def _lose(self, peer: Peer) -> None:
        self._rivals.pop(peer, None)
        if (node := self._node_of(peer)) is None:
            return
        del self._peers[node]
        for replica, spread in self._spreads.items():
            if node in spread.running_on:
                self._ended(spread, node, Exit.killed(replica, f"lost its node {node}"))
        for rival in self._rivals_for(node):
            self._admit(rival, self._rivals.pop(rival))
