"""State transfer over HTTP: the donor offers its live tensors, and joiners fetch them."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from datetime import timedelta
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import h11
from torch import Tensor

from ftrt import _args, _net
from ftrt.ckpt import codec, dtensor, frames, manifest, tree, wire
from ftrt.ckpt.decoder import Decoder
from ftrt.ckpt.http_server import Offer, StateServer
from ftrt.ckpt.manifest import BadStream
from ftrt.ckpt.transport import CheckpointTransport, Progress, T, seconds
from ftrt.comm.streams import wait_for_current_streams
from ftrt.errors import Refused, RuntimeTimeoutError


class HTTPTransport(CheckpointTransport[T]):
    """The default transport.

    Args:
        timeout: how long the donor bears with a joiner that has stopped reading, at least.
        num_chunks: how many connections a joiner fetches over at once; 0 means one.
        allow_pickle: pickle what the codec cannot carry. Both sides must allow it.
    """

    uses_process_group = False

    def __init__(
        self,
        timeout: timedelta = timedelta(seconds=60),
        num_chunks: int = 0,
        *,
        allow_pickle: bool = False,
    ) -> None:
        num_chunks = _args.whole("num_chunks", num_chunks, 0)
        self._timeout = seconds(timeout)
        self._streams = min(max(num_chunks, 1), wire.MAX_STREAMS)
        self._allow_pickle = allow_pickle
        self._lock = threading.Lock()
        self._host: str | None = None
        self._server: StateServer | None = None
        self._closed = False
        self._prepared: tuple[object, Callable[[int], None] | None] = (None, None)
        self._receives: set[wire.Connections] = set()
        self._sent: tuple[T, timedelta] | None = None
        """For `allow_checkpoint`."""

    def set_host(self, host: str) -> None:
        with self._lock:
            self._host = host.strip("[]")
            if self._server is not None and self._server.host != self._host:
                self._server.close(wait=True)
                self._server = None

    def _listening(self) -> StateServer:
        with self._lock:
            if self._closed:
                raise RuntimeError("the transport was shut down")
            if self._server is None:
                self._server = StateServer(self._host or _net.default_host().strip("[]"))
            return self._server

    def address(self) -> str:
        """The server's URL, without the token."""
        server = self._listening()
        return f"http://{_net.join_address(server.host, server.port)}/"

    def metadata(self) -> str:
        return f"{self.address()}#{self._listening().token}"

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: T, timeout: timedelta
    ) -> None:
        """Offer the state until `disallow_checkpoint`. Copies nothing and returns at once."""
        server, patience = self._listening(), max(seconds(timeout), self._timeout)
        state = self._encode(step, state_dict, patience)
        self._sent = state_dict, timeout
        # A later joiner of the same export may have begun to read before this call.
        if not server.is_offering(step, state):
            server.offer(Offer(step, state, patience))

    def _offer_while_training(
        self,
        step: int,
        state_dict: T,
        timeout: timedelta,
        live: list[Tensor],
        unchanged: Callable[[], bool],
    ) -> None:
        """Copy all but the `live` tensors. A transfer fails unless they are still `unchanged`."""
        patience = max(seconds(timeout), self._timeout)
        state = self._encode(step, state_dict, patience)
        shared = {_memory_of(tensor) for tensor in live if tree.is_dense(tensor)}
        tensors = [t if _memory_of(t) in shared else t.clone() for t in state.tensors]
        wait_for_current_streams(tensors)
        self._listening().offer(Offer(step, replace(state, tensors=tensors), patience, unchanged))

    def _encode(self, step: int, state_dict: T, patience: float) -> codec.Encoded:
        try:
            return codec.encode(state_dict, self._allow_pickle)
        except Exception as error:
            self._listening().offer(Offer(step, str(error), patience))
            raise

    def disallow_checkpoint(self) -> None:
        if (server := self._server) is not None:
            server.offer(None)

    def allow_checkpoint(self, step: int) -> None:
        """Offer again, as that of `step`, the state that `send_checkpoint` was last given."""
        if self._sent is None:
            raise RuntimeError("there is no state to allow: call send_checkpoint() first")
        self.send_checkpoint([], step, *self._sent)

    def _forget_state(self) -> None:
        """An export may be a copy, which should not outlive its heal."""
        self._sent = None

    def prepare_receive(self, into: object | None, progress: Callable[[int], None]) -> None:
        self._prepared = (into, progress)

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> T:
        connections = wire.Connections()
        with self._lock:
            (into, report), self._prepared = self._prepared, (None, None)
            self._receives.add(connections)
        try:
            fetch = _Fetch(metadata, step, seconds(timeout), connections)
            state: T = fetch.run(into, Progress(report), self._streams, self._allow_pickle)
            return state
        finally:
            with self._lock:
                self._receives.remove(connections)

    def abort(self) -> None:
        """An offer stands, since other joiners may be reading it: see `disallow_checkpoint`."""
        with self._lock:
            for connections in self._receives:
                connections.cut("the transfer was aborted")

    def shutdown(self, wait: bool = True) -> None:
        with self._lock:
            server, self._server, self._closed = self._server, None, True
        self._forget_state()
        self.abort()
        if server is not None:
            server.close(wait)


def _memory_of(tensor: Tensor) -> tuple[object, int]:
    local = dtensor.local(tensor.detach())
    return local.device, local.untyped_storage().data_ptr()


class _Fetch:
    """One joiner's requests for one state."""

    def __init__(
        self, metadata: str, step: int, timeout: float, connections: wire.Connections
    ) -> None:
        url, _, self._token = metadata.strip().partition("#")
        host, self._port = _net.split_address(url, "the donor's metadata")
        self._ip = _net.resolve(host, "the donor's hostname= or FTRT_HOST")
        self._donor = _net.join_address(host, self._port)
        self._step = step
        self._timeout = timeout
        self._connections = connections

    def run(self, into: object, progress: Progress, streams: int, allow_pickle: bool) -> Any:
        with self._get("", "made no offer") as (donor, headers):
            described = manifest.read(donor.read)
        if not re.fullmatch("[0-9a-f]+", offer := headers.get(b"offer", b"").decode("latin-1")):
            raise BadStream(f"the donor {self._donor} did not name its offer")
        decoder = Decoder(described, into, allow_pickle)
        planned = frames.plan(decoder.blobs)
        count = max(min(streams, len(planned)), 1)

        def stream(index: int) -> None:
            stage = frames.Stage(decoder.tensors)
            with self._get(f"/{offer}/{index}/{count}", "was silent") as (donor, _):
                progress.begin()
                for frame in planned[index::count]:
                    self._connections.check()
                    donor.read_into(frames.memory(stage.space(frame)))
                    stage.scatter(frame)
                    progress.add(frame.size_bytes)
                if donor.read(len(wire.TRAILER)) != wire.TRAILER:
                    raise BadStream("the state does not end where its manifest says")

        if count == 1:
            stream(0)
        else:
            # Leaving the pool waits for every stream, so none writes after an error.
            with ThreadPoolExecutor(count, "ftrt-fetch") as pool:
                try:
                    for future in as_completed([pool.submit(stream, i) for i in range(count)]):
                        future.result()
                except BaseException:
                    self._connections.cut("another stream failed")
                    raise
        self._connections.check()
        return decoder.finish()

    @contextlib.contextmanager
    def _get(self, path: str, silence: str) -> Iterator[tuple[wire.Exchange, dict[bytes, bytes]]]:
        asking = f"fetching step {self._step} from {self._donor}"
        try:
            with self._connections.connect(self._ip, self._port, self._timeout) as sock:
                donor = wire.Exchange(sock, h11.CLIENT)
                donor.send_head(self._request(path))
                response = donor.read_head()
                if response.status_code != HTTPStatus.OK:
                    raise _refusal(donor, response)
                yield donor, dict(response.headers)
        except OSError as error:
            self._connections.check()
            if isinstance(error, TimeoutError):
                reason = f"timed out, as the donor {silence} for {self._timeout:g} s"
                raise RuntimeTimeoutError(f"{asking}: {reason}") from None
            kind = Refused if isinstance(error, Refused) else ConnectionError
            raise kind(f"{asking}: {error.strerror or error}") from None

    def _request(self, path: str) -> h11.Request:
        headers = [
            ("Connection", "close"),
            ("Host", quote(self._donor, safe=":[]")),
            ("Authorization", f"Bearer {quote(self._token)}".strip()),
        ]
        return h11.Request(method="GET", target=f"/{self._step}{path}", headers=headers)


def _refusal(donor: wire.Exchange, response: h11.Response) -> Exception:
    status = response.status_code
    size = min(int(dict(response.headers).get(b"content-length", 0)), wire.MAX_HEAD_BYTES)
    reason = donor.read(size).decode(errors="replace") or f"HTTP status {status}"
    if status == HTTPStatus.NOT_IMPLEMENTED:
        return codec.donor_cannot_send(reason)
    return (Refused if status == HTTPStatus.FORBIDDEN else ConnectionError)(reason)
