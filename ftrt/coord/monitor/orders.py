"""The kills and drains that operators have ordered, so that none is taken for a crash."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from ftrt.coord.custom.assembly import Attendee
from ftrt.coord.machines.job import Event
from ftrt.coord.machines.members import Member
from ftrt.coord.version import digest

KEPT_ORDERS = 4096

Replica = Member | Attendee
Verb = Literal["kill", "drain"]


def process_of(replica: Replica) -> str:
    """Empty for a `LighthouseClient`'s id, which is no process."""
    identity = replica.key if isinstance(replica, Member) else replica.managed_by
    return "" if identity is None else f"{digest(identity):016x}"


@dataclass
class Order:
    verb: Verb
    replica: Replica
    process: str
    at: float
    outcome: Literal["awaited", "silent", "ended"] = "awaited"


class Orders:
    def __init__(self, silent_after_s: float) -> None:
        self._silent_after_s = silent_after_s
        self._by_process: dict[str, Order] = {}
        self._by_name: dict[str, list[Order]] = {}
        """Only those that are awaited."""

    def find(self, process: str) -> Order | None:
        return self._by_process.get(process)

    def add(self, verb: Verb, replica: Replica, now: float) -> None:
        order = Order(verb, replica, process_of(replica), now)
        if earlier := self._by_process.pop(order.process, None):
            self._stop_awaiting(earlier)
        self._by_process[order.process] = order
        self._by_name.setdefault(replica.name, []).append(order)
        if len(self._by_process) > KEPT_ORDERS:
            self._stop_awaiting(self._by_process.pop(next(iter(self._by_process))))

    def awaited(self, name: str) -> list[Order]:
        return self._by_name.get(name, [])

    def conclude(self, order: Order, ending: Event) -> tuple[Event, str]:
        """The replica's death or leave as operators should read it, and its cause."""
        self._stop_awaiting(order)
        # A process that is killed closes its connection. One that fell silent may still exist.
        silent = ending.kind == "death" and (
            ending.at - order.replica.heard_at > self._silent_after_s
        )
        order.outcome = "silent" if silent else "ended"
        if order.verb == "drain" and ending.kind == "leave":
            how = "left at an operator's request"
        elif order.verb == "kill" and silent:
            how = "was dropped as silent: an operator killed it, but it has not ended"
        elif order.verb == "kill" and ending.kind == "death":
            how = "is gone (killed by an operator)"
        else:
            return ending, ending.kind
        return dataclasses.replace(ending, text=f"{ending.replica} {how}"), order.verb

    def _stop_awaiting(self, order: Order) -> None:
        name = order.replica.name
        if others := [other for other in self._by_name.pop(name, []) if other is not order]:
            self._by_name[name] = others


def note(order: Order, now: float) -> str:
    if order.outcome == "ended":
        return "killed by an operator" if order.verb == "kill" else "drained by an operator"
    waited = f"{now - order.at:.0f} s ago"
    if order.verb == "drain":
        return f"asked to drain {waited}"
    known = ", as far as is known" if order.outcome == "silent" else ""
    return f"told to die {waited}, but it has not ended{known}"
