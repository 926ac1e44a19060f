"""The donor's side of `HTTPTransport`.

GET /STEP                       waits for an offer at that step; its id, and its manifest
GET /STEP/OFFER/INDEX/COUNT     every COUNT-th frame from INDEX on, then the trailer
"""

import contextlib
import hmac
import logging
import queue
import re
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus

import h11

from ftrt import _net
from ftrt.ckpt import frames, wire
from ftrt.ckpt.codec import Encoded, view_key
from ftrt.ckpt.manifest import BadStream

logger = logging.getLogger("ftrt.ckpt")

MAX_CONNECTIONS = 512
_REQUEST_TIMEOUT_SEC = 10.0
_PATH = re.compile(r"/(-?[0-9]{1,20})(?:/([0-9a-f]+)/([0-9]{1,4})/([0-9]{1,4}))?")


@dataclass
class Offer:
    step: int
    state: Encoded | str
    """The state, or why it could not be encoded."""
    timeout: float
    unchanged: Callable[[], bool] = lambda: True
    """Asked once a stream has been read. Without its trailer, the joiner loads nothing."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    transfers: wire.Connections = field(default_factory=wire.Connections)


class StateServer:
    def __init__(self, host: str) -> None:
        self.host = host
        self.token = secrets.token_urlsafe(32)
        self._listener = wire.close_on_fork(_net.listen(host, 0, "hostname= or FTRT_HOST"))
        self._listener.settimeout(1)  # only on Linux does shutdown() wake an accept()
        self.port: int = self._listener.getsockname()[1]
        self._connections = wire.Connections()
        self._lock = threading.Lock()
        self._offer: Offer | None = None
        self._waiting: set[queue.SimpleQueue[Offer]] = set()
        self._thread = threading.Thread(target=self._accept, name="ftrt-state", daemon=True)
        self._thread.start()

    def offer(self, offer: Offer | None) -> None:
        """Replace what is offered. On return nothing reads the previous offer's tensors."""
        with self._lock:
            previous, self._offer = self._offer, offer
            if offer is not None:
                for inbox in self._waiting:
                    inbox.put(offer)
        if previous is not None:
            previous.transfers.cut("the offer was withdrawn")
            previous.transfers.wait_closed()

    def is_offering(self, step: int, state: Encoded) -> bool:
        """Whether these very tensors, and the same plain values, are on offer at `step`."""
        offer = self._offer
        if offer is None or offer.step != step or isinstance(offer.state, str):
            return False
        pairs = zip(offer.state.tensors, state.tensors, strict=False)
        same = (view_key(old) == view_key(new) or not new.numel() for old, new in pairs)
        return offer.state.manifest == state.manifest and all(same)

    def close(self, wait: bool) -> None:
        self.offer(None)
        self._connections.cut("the transport was shut down")
        if wait:
            self._thread.join()
            self._connections.wait_closed()

    def _accept(self) -> None:
        slots = threading.Semaphore(MAX_CONNECTIONS)

        def serve(sock: socket.socket) -> None:
            try:
                with sock, self._connections.holding(sock):
                    self._serve(sock)
            except (OSError, BadStream) as error:
                logger.debug("a state transfer ended early: %s", error)
            finally:
                slots.release()

        with (
            self._listener,
            contextlib.suppress(ConnectionAbortedError),
            self._connections.holding(self._listener),
        ):
            while True:
                try:
                    sock = wire.close_on_fork(self._listener.accept()[0])
                except OSError as error:
                    self._connections.check()
                    if not isinstance(error, TimeoutError):
                        time.sleep(0.05)  # out of descriptors, for now
                    continue
                if slots.acquire(blocking=False):
                    threading.Thread(target=serve, args=(sock,), daemon=True).start()
                else:
                    sock.close()

    def _serve(self, sock: socket.socket) -> None:
        sock.settimeout(_REQUEST_TIMEOUT_SEC)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        joiner = wire.Exchange(sock, h11.SERVER)
        request = joiner.read_head()
        given = dict(request.headers).get(b"authorization", b"")
        if not hmac.compare_digest(given, f"Bearer {self.token}".encode()):
            return _refuse(joiner, HTTPStatus.FORBIDDEN, "the transfer token is wrong")
        if request.method != b"GET" or not (path := _PATH.fullmatch(request.target.decode())):
            return _refuse(joiner, HTTPStatus.BAD_REQUEST, "this is not a request for state")
        step, offer_id = int(path[1]), path[2]
        offer = self._offer if offer_id else self._await_offer(sock, step)
        if offer is None or (offer_id and offer_id != offer.id):
            return _refuse(joiner, HTTPStatus.GONE, "the donor withdrew its state")
        if offer.step != step:
            return _refuse(joiner, HTTPStatus.CONFLICT, f"the donor is at step {offer.step}")
        if isinstance(offer.state, str):
            return _refuse(joiner, HTTPStatus.NOT_IMPLEMENTED, offer.state)
        sock.settimeout(offer.timeout)
        with offer.transfers.holding(sock):
            if not offer_id:
                _respond(joiner, HTTPStatus.OK, len(offer.state.manifest), Offer=offer.id)
                return joiner.send(offer.state.manifest)
            index, count = int(path[3]), int(path[4])
            if not index < count <= wire.MAX_STREAMS:
                return _refuse(joiner, HTTPStatus.BAD_REQUEST, f"no stream {index} of {count}")
            share = frames.plan(offer.state.blobs)[index::count]
            _respond(joiner, HTTPStatus.OK, sum(f.size_bytes for f in share) + len(wire.TRAILER))
            stage = frames.Stage(offer.state.tensors)
            for frame in share:
                joiner.send(frames.memory(stage.gather(frame)))
            offer.transfers.check()
            if offer.unchanged():
                joiner.send(wire.TRAILER)

    def _await_offer(self, sock: socket.socket, step: int) -> Offer | None:
        """An offer at `step` or later, or None once the joiner has hung up."""
        inbox: queue.SimpleQueue[Offer] = queue.SimpleQueue()
        with self._lock:
            self._waiting.add(inbox)
            if self._offer is not None:
                inbox.put(self._offer)
        try:
            while not wire.is_ready(sock, select.POLLIN):
                with contextlib.suppress(queue.Empty):
                    if (offer := inbox.get(timeout=0.05)).step >= step:
                        return offer
            return None
        finally:
            with self._lock:
                self._waiting.remove(inbox)


def _respond(joiner: wire.Exchange, status: HTTPStatus, length: int, **extra: str) -> None:
    headers = [("Connection", "close"), ("Content-Length", str(length)), *extra.items()]
    joiner.send_head(h11.Response(status_code=status.value, reason=status.phrase, headers=headers))


def _refuse(joiner: wire.Exchange, status: HTTPStatus, reason: str) -> None:
    body = reason.encode(errors="replace")[: wire.MAX_HEAD_BYTES]
    _respond(joiner, status, len(body))
    joiner.send(body)
