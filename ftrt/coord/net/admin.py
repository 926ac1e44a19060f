"""An operator's requests to a lighthouse."""

import time
from typing import Any

from ftrt.coord.messages import MAX_CAUSE_LENGTH, Dismiss, GetStatus, GiveUp, Kill, Message, Refusal
from ftrt.coord.net.dealer import Dealer, await_greeting, wait_readable
from ftrt.coord.status import PassedOn, Status, StatusReply
from ftrt.errors import Refused, RuntimeTimeoutError

_OPTION = "--lighthouse or FTRT_LIGHTHOUSE"


def fetch_status(address: str, timeout: float = 5.0, curves: bool = False) -> Status:
    reply: StatusReply = _request(address, GetStatus(curves), timeout)
    return reply.status


def kill_replica(address: str, name: str, timeout: float = 5.0, process: str = "") -> PassedOn:
    """With a `process` from the status, no other is killed, and a repeat tells if it has ended."""
    reply: PassedOn = _request(address, Kill(name, process), timeout)
    return reply


def drain_replica(address: str, name: str, timeout: float = 5.0, process: str = "") -> PassedOn:
    reply: PassedOn = _request(address, Dismiss(name, process), timeout)
    return reply


def report_failure(address: str, cause: str, timeout: float = 5.0) -> None:
    _request(address, GiveUp(cause[:MAX_CAUSE_LENGTH]), timeout)


def _request(address: str, request: Message, timeout: float) -> Any:
    deadline = time.monotonic() + timeout
    replies: list[Any] = []
    dealer = Dealer(
        address, _OPTION, StatusReply | PassedOn, lambda: None, replies.append, lambda silent: None
    )
    try:
        await_greeting(dealer, timeout, "the lighthouse", f"check {_OPTION}")
        dealer.send(request)
        while True:
            dealer.poll(time.monotonic())
            if replies:
                break
            if time.monotonic() >= deadline or not dealer.connected:
                raise RuntimeTimeoutError(f"the lighthouse at {dealer.address} did not answer")
            wait_readable(dealer.descriptors, 0.05)
    finally:
        dealer.close()
    if isinstance(replies[0], Refusal):
        raise Refused(replies[0].reason)
    return replies[0]
