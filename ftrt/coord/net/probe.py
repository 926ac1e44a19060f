"""Tries whether this host can reach others, by opening a TCP connection to each."""

import errno
import socket
import threading

from ftrt import _net
from ftrt.errors import ConfigError

_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN)


def unreachable(addresses: tuple[str, ...], timeout_s: float) -> tuple[int, ...]:
    """The places of those that give no answer."""
    found: list[int] = []

    def try_one(place: int) -> None:
        if _is_cut(addresses[place], timeout_s):
            found.append(place)

    # Not a pool, whose threads would hold up the interpreter's exit.
    threads = [
        threading.Thread(target=try_one, args=[place], name="ftrt-probe", daemon=True)
        for place in range(len(addresses))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return tuple(sorted(found))


def _is_cut(address: str, timeout_s: float) -> bool:
    """A refusal is an answer, and a name that does not resolve says nothing about the link."""
    try:
        host, port = _net.split_address(address, "a replica's address")
        socket.create_connection((_net.resolve(host, ""), port), timeout_s).close()
    except ConfigError:
        return False
    except OSError as error:
        return isinstance(error, TimeoutError) or error.errno in _NO_ROUTE
    return False
