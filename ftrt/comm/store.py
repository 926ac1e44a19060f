"""Hosting and reaching the TCPStores at which groups meet."""

import contextlib
import errno
import hmac
import itertools
import os
import select
import socket
import struct
import threading
import time
from datetime import timedelta
from typing import Self

from ftrt import _args, _env, _net
from ftrt._torch import c10d
from ftrt.errors import ConfigError, RuntimeTimeoutError

# TCPStore's wire protocol (torch/csrc/distributed/c10d/TCPStoreBackend.hpp).
_VALIDATE, _SET, _ADD, _WAIT = b"\x00", b"\x01", b"\x04", b"\x06"
_DELETE, _MULTI_GET, _PING = b"\x08", b"\x0a", b"\x0d"
_MAGIC = struct.pack("=I", 0x3C85F7CE)
_SIZE = struct.Struct("=Q")
_MAX_VALUE_BYTES = 1 << 20
_SIGNATURE_BYTES = 32
_RETRY_SECONDS = 0.02
_GAVE_UP = b"gave up"


def serve_store(host: str, port: int = 0, option: str = "store_port") -> tuple[c10d.TCPStore, str]:
    """A TCPStore that listens on `host` alone, and its `host:port`. It ends when dropped."""
    listener = _net.listen(host, port, option)
    ip, port = listener.getsockname()[:2]
    if _net.is_wildcard(ip):
        ip = "::1" if ":" in ip else _net.LOOPBACK
    store = c10d.TCPStore(
        ip, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, _net.join_address(host.strip("[]"), port)


def split_store_address(address: str) -> tuple[str, int, str]:
    """The host, port and prefix of `host:port/prefix`."""
    host, port = _net.split_address(address, "store_addr")
    return host, port, address.strip().split("://", 1)[-1].partition("/")[2]


def connect_store(address: str, timeout: timedelta | float) -> c10d.Store:
    """A client of the store at `host:port`, or `host:port/prefix`, which may still be starting."""
    seconds = _args.seconds("timeout", timeout)
    with Rendezvous(address, seconds) as probe:
        probe.connect()
    store = c10d.TCPStore(
        probe.ip, probe.port, timeout=timedelta(seconds=seconds), wait_for_workers=False
    )
    return c10d.PrefixStore(probe.prefix, store) if probe.prefix else store


class Rendezvous:
    """Exchanges of small values through a TCPStore, which another thread can cancel.

    PyTorch's own client cannot be interrupted, looks up host names in reverse, and prints a stack
    trace at every retry, so this speaks the few requests that it needs by itself.
    """

    def __init__(self, address: str, timeout_seconds: float) -> None:
        self.host, self.port, self.prefix = split_store_address(address)
        self.ip = ""
        self._name = f"the store at {_net.join_address(self.host, self.port)}"
        self._timeout_seconds = timeout_seconds
        self._deadline = time.monotonic() + timeout_seconds
        self._cancelled = threading.Event()
        self._socket: socket.socket | None = None
        self._own_key = b""
        self._rounds = itertools.count()  # Gloo has one for each interface
        self.waiting_for = f"{self._name} (store_addr)"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(failed=error_type is not None)

    def cancel(self) -> None:
        self._cancelled.set()

    def connect(self) -> str:
        """Reach the store, and return the local address that did."""
        self.ip = _net.resolve(self.host, "store_addr")
        while True:
            self._socket = socket.socket(socket.AF_INET6 if ":" in self.ip else socket.AF_INET)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.setblocking(False)
            code = self._socket.connect_ex((self.ip, self.port))
            if code == errno.EINPROGRESS:
                self._wait_until_ready(select.POLLOUT)
                code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            # Retrying a closed local port can end in a socket that is connected to itself.
            if code == 0 and self._socket.getsockname() != self._socket.getpeername():
                break
            self._socket.close()
            self.waiting_for = f"{self._name} (store_addr): {os.strerror(code)}"
            self._cancelled.wait(_RETRY_SECONDS)
            self.check()
        self.waiting_for = f"an answer from {self._name} (store_addr)"
        nonce = os.urandom(4)
        self._send(_VALIDATE + _MAGIC + _PING + nonce)
        if self._receive(4) != nonce:
            raise ConfigError(f"store_addr: {self._name} is not a TCPStore")
        return str(self._socket.getsockname()[0])

    def exchange(self, rank: int, world_size: int, value: bytes) -> list[bytes]:
        """Publish this rank's value, and return every rank's."""
        folder = f"/{self.prefix}/ftrt/{next(self._rounds)}"
        keys = [_sized(f"{folder}/{peer}".encode()) for peer in range(world_size)]
        self._own_key = keys[rank]
        self.waiting_for = f"all {world_size} ranks to reach {self._name}"
        all_keys = _SIZE.pack(world_size) + b"".join(keys)
        signed = _signature(self._own_key, value) + value
        self._send(_SET + self._own_key + _sized(signed) + _WAIT + all_keys)
        self._receive(1)
        readers = _sized(f"{folder}/readers".encode())
        self._send(_MULTI_GET + all_keys + _ADD + readers + _SIZE.pack(1))
        values = [self._receive(*_SIZE.unpack(self._receive(_SIZE.size))) for _ in keys]
        if self._receive(_SIZE.size) == _SIZE.pack(world_size):  # the last reader tidies up
            self._own_key = b""
            self._send(b"".join(_DELETE + key for key in [*keys, readers]))
            self._receive(_SIZE.size * (world_size + 1))
        if _GAVE_UP in values:
            raise ConnectionError(f"rank {values.index(_GAVE_UP)} gave up on the rendezvous")
        for peer, signed in enumerate(values):  # Gloo crashes on a malformed address
            signature, values[peer] = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
            if not hmac.compare_digest(signature, _signature(keys[peer], values[peer])):
                self._own_key = b""  # it stays, so that every rank finds the cause for itself
                raise ConnectionError(
                    f"rank {peer} has another FTRT_SECRET, or others use the prefix {self.prefix!r}"
                )
        self.waiting_for = "the other ranks to connect"
        return values

    def close(self, failed: bool = False) -> None:
        if self._socket is not None:
            if failed and self._own_key:  # so that a latecomer fails at once
                with contextlib.suppress(OSError):
                    self._socket.send(_SET + self._own_key + _sized(_GAVE_UP))
            self._socket.close()

    def timed_out(self) -> TimeoutError:
        return RuntimeTimeoutError(f"waited {self._timeout_seconds:g} s for {self.waiting_for}")

    def check(self) -> None:
        if self._cancelled.is_set():
            raise ConnectionAbortedError("the rendezvous was cancelled")
        if time.monotonic() > self._deadline:
            raise self.timed_out()

    def _wait_until_ready(self, event: int) -> socket.socket:
        assert self._socket is not None
        poller = select.poll()
        poller.register(self._socket, event)
        while not poller.poll(_RETRY_SECONDS * 1000):
            self.check()
        return self._socket

    def _send(self, data: bytes) -> None:
        while data:
            data = data[self._wait_until_ready(select.POLLOUT).send(data) :]

    def _receive(self, size: int) -> bytes:
        if size > _MAX_VALUE_BYTES:
            raise ConnectionError(f"{self._name} sent {size} bytes, over {_MAX_VALUE_BYTES}")
        data = b""
        while len(data) < size:
            try:
                part = self._wait_until_ready(select.POLLIN).recv(size - len(data))
            except ConnectionResetError:
                part = b""
            if not part:
                raise ConnectionError(f"{self._name} closed the connection")
            data += part
        return data


def _signature(key: bytes, value: bytes) -> bytes:
    return hmac.digest(os.fsencode(_env.text("FTRT_SECRET") or ""), key + value, "sha256")


def _sized(data: bytes) -> bytes:
    return _SIZE.pack(len(data)) + data
