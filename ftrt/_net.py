"""Addresses, and listening only where the job needs it."""

import contextlib
import fcntl
import functools
import ipaddress
import logging
import socket
import struct
from pathlib import Path
from urllib.parse import urlsplit

from ftrt import _env
from ftrt.errors import ConfigError

logger = logging.getLogger("ftrt")

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def split_address(address: str, option: str) -> tuple[str, int]:
    """Split `tcp://h:p`, `http://h:p` or `h:p`. `option` names its source in the error."""
    cleaned = str(address).strip()
    try:
        parts = urlsplit(cleaned if "://" in cleaned else f"tcp://{cleaned}")
        if parts.scheme in ("tcp", "http") and parts.hostname and parts.port is not None:
            return ("0.0.0.0" if parts.hostname == "*" else parts.hostname), parts.port
    except ValueError:
        pass
    raise ConfigError(f"{option} must be HOST:PORT, or [IPV6]:PORT, not {address!r}")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str, option: str) -> str:
    """The IP address of `host`, IPv4 if it has both."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{option}: cannot resolve the host {host!r} ({error})") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(ip: str) -> bool:
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_wildcard(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_unspecified


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def route_to(host: str, option: str) -> str:
    """The address of the interface that reaches `host`. Nothing is sent."""
    ip = resolve(host, option)
    try:
        with socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
            probe.connect((ip, 9))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ConfigError(f"{option}: no route to {host} ({error.strerror})") from None


def is_own_name(host: str, option: str) -> bool:
    """Whether it is a name that means loopback only here, as Debian maps a machine's own name."""
    ip = resolve(host, option)
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host.strip("[]"))
        return False
    return is_loopback(ip) and "localhost" not in host.lower()


def shut_in(own_name: str) -> str:
    return (
        f"{own_name!r} is the loopback address {resolve(own_name, '')} on this machine (see "
        "/etc/hosts), which other machines cannot reach"
    )


def outward_host() -> str | None:
    """The IPv4 address of the default route's interface, or of the only one that has a route."""
    try:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
        defaults = [name for name, *rest in routes if rest[0] == rest[6] == "00000000"]
        (name,) = defaults[:1] or {name for name, *_ in routes} - {"lo"}
        with socket.socket(type=socket.SOCK_DGRAM) as handle:
            answer = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", name.encode()))
    except (OSError, ValueError):
        return None
    return socket.inet_ntoa(answer[20:24])


def is_listening(host: str, port: int, option: str) -> bool:
    address = resolve(host, option), port
    with contextlib.suppress(OSError), socket.create_connection(address, timeout=5):
        return True
    return False


def default_host() -> str:
    """Where a server that was given no host listens: `FTRT_HOST`, or else loopback."""
    return _env.text("FTRT_HOST") or LOOPBACK


def listen(host: str, port: int, option: str) -> socket.socket:
    """A listening TCP socket, or an error that names the address and `option`."""
    ip = resolve(host, option)
    try:
        listener = socket.create_server(
            (ip, port), family=_family(ip), backlog=4096, dualstack_ipv6=ip == "::"
        )
    except (OSError, OverflowError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).split(" (while")[0]
        raise ConfigError(
            f"cannot listen on {join_address(host, port)}: {reason}; choose another with {option}"
        ) from None
    if not is_loopback(ip) and not _env.text("FTRT_SECRET"):
        _warn_open(ip)
    return listener


@functools.cache
def _warn_open(ip: str) -> None:
    logger.warning(
        "listening on %s without FTRT_SECRET: whoever can reach it can join the job and read "
        "its state",
        ip,
    )
