"""State transfer over a process group's own sends and receives.

donor   preamble (step, whether it has a state, length), then the manifest or the reason why not
joiner  whether it accepts; one that does not drops out, and the group stays usable
donor   the frames, then a trailer once all of them have been read
joiner  a receipt, so that the donor does not leave the group with frames on their way
"""

import contextlib
import io
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ftrt.ckpt import codec, frames, manifest
from ftrt.ckpt.decoder import Decoder
from ftrt.ckpt.manifest import BadStream
from ftrt.ckpt.transport import CheckpointTransport, Progress, T, seconds
from ftrt.comm import ProcessGroup
from ftrt.errors import RuntimeTimeoutError, describe

_TAG = 0x5747
_FRAME_BYTES = 16 << 20  # with 4 MiB, Gloo on two x86 cores took a third longer
_FRAMES_IN_FLIGHT = 8  # so that the link does not wait for Python between frames
_CONNECTIONS = 2  # Gloo moves each one's bytes on a single thread
_BUFFERS = 2  # for frames that cannot travel from where they lie
_PREAMBLE, _TRAILER = 0x66747274_00000001, 0x66747274_FFFFFFFF


class PGTransport(CheckpointTransport[T]):
    """Sends state over `pg`, which holds the donor and its joiners.

    Args:
        timeout: the longest silence between frames that either side bears, at least. A call
            that names no timeout of its own waits as long for the other side to begin.
        device: where `pg` wants its tensors. Those that lie elsewhere go through a small buffer.
        state_dict: returns this replica's state, whose tensors are then received in place.
        allow_pickle: pickle what the codec cannot carry. Both sides must allow it.
    """

    def __init__(
        self,
        pg: dist.ProcessGroup,
        timeout: timedelta = timedelta(seconds=60),
        device: torch.device | str = "cpu",
        state_dict: Callable[[], object] | None = None,
        *,
        allow_pickle: bool = False,
    ) -> None:
        if isinstance(pg, ProcessGroup):
            pg._widen(_CONNECTIONS)
        self._pg = pg
        self._timeout = seconds(timeout)
        self._device = torch.device(device)
        self._state_dict = state_dict
        self._allow_pickle = allow_pickle
        self._prepared: tuple[object, Callable[[int], None]] | None = None
        self._lock = threading.Lock()
        self._active: dict[_Link, bool] = {}
        """The transfers in progress, and whether each is a send."""

    def metadata(self) -> str:
        return "process group"

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: T, timeout: timedelta | None = None
    ) -> None:
        """Returns once every joiner has the state or has refused it."""
        unsupported = None
        with self._link(timeout, sending=True) as link:
            try:
                encoded = codec.encode(state_dict, self._allow_pickle)
                body = encoded.manifest
            except codec.UnsupportedState as error:
                unsupported, body = error, str(error).encode(errors="replace")
            link.send_numbers(dst_ranks, _PREAMBLE, step, unsupported is None, len(body))
            raw = torch.frombuffer(bytearray(body), dtype=torch.uint8)
            link.wait(link.send(dst_ranks, raw.to(link.device)))
            if accepted := [rank for rank in dst_ranks if link.recv_numbers(rank, 1)[0]]:
                link.timeout = max(link.timeout, self._timeout)
                _send_frames(link, accepted, encoded)
        if unsupported is not None:
            raise unsupported

    def disallow_checkpoint(self) -> None:
        self._cut("the donor withdrew its state", sends_only=True)

    def prepare_receive(self, into: object | None, progress: Callable[[int], None]) -> None:
        self._prepared = (into, progress)

    def recv_checkpoint(
        self, src_rank: int, metadata: str, step: int, timeout: timedelta | None = None
    ) -> T:
        prepared, self._prepared = self._prepared, None
        refusal = None
        with self._link(timeout, sending=False) as link:
            into, report = prepared or (self._state_dict and self._state_dict(), None)
            mark, offered, has_state, length = link.recv_numbers(src_rank, 4)
            if mark != _PREAMBLE:
                raise BadStream(f"rank {src_rank} did not send ftrt's state format")
            manifest.check_length(length)
            raw = link.recv_now(src_rank, length, torch.uint8)
            body = bytes(frames.memory(raw))
            try:
                if offered != step:
                    raise ConnectionError(f"fetching step {step}: the donor is at step {offered}")
                if not has_state:
                    raise codec.donor_cannot_send(body.decode(errors="replace"))
                decoder = Decoder(manifest.read(io.BytesIO(body).read), into, self._allow_pickle)
            except (ConnectionError, codec.UnsupportedState, BadStream) as error:
                refusal = error
            link.send_numbers([src_rank], refusal is None)
            if refusal is None:
                link.timeout = max(link.timeout, self._timeout)
                _recv_frames(link, src_rank, decoder, Progress(report))
        if refusal is not None:
            raise refusal
        state: T = decoder.finish()
        return state

    def abort(self) -> None:
        """If a transfer is in progress, this aborts the group, which must be configured anew."""
        self._cut("the transfer was aborted", sends_only=False)

    def shutdown(self, wait: bool = True) -> None:
        self.abort()

    def _cut(self, reason: str, sends_only: bool) -> None:
        with self._lock:
            if links := [link for link, sends in self._active.items() if sends or not sends_only]:
                for link in links:
                    link.cut_because = reason
                self._abort_group(reason)

    def _abort_group(self, cause: str) -> None:
        if isinstance(self._pg, ProcessGroup):
            self._pg._explain_abort(cause)
        self._pg.abort()

    @contextlib.contextmanager
    def _link(self, timeout: timedelta | None, sending: bool) -> Iterator["_Link"]:
        timeout_s = self._timeout if timeout is None else seconds(timeout)
        # "cuda" becomes "cuda:3", which is what tensors compare with.
        link = _Link(self._pg, torch.empty(0, device=self._device).device, timeout_s)
        with self._lock:
            self._active[link] = sending
        try:
            yield link
            link.check()
        except BaseException as error:
            cause = describe(error)
            if late := isinstance(error, TimeoutError):
                other = "a joiner" if sending else "another joiner or the donor"
                slow = f"or the link is too slow for frames of {_FRAME_BYTES >> 20} MiB"
                cause = f"timed out, as {other} was silent {slow} ({error})"
            # Or a receive that is still posted would write later.
            self._abort_group(f"a state transfer ended: {cause}")
            link.check()
            if late:
                raise RuntimeTimeoutError(cause) from error
            if isinstance(error, RuntimeError):
                raise ConnectionError(f"the state transfer broke off: {error}") from error
            raise
        finally:
            with self._lock:
                del self._active[link]


class _Link:
    """One transfer's use of the group."""

    def __init__(self, pg: Any, device: torch.device, timeout: float) -> None:
        self._pg = pg
        self.device = device
        self.timeout = timeout
        self.cut_because: str | None = None

    def check(self) -> None:
        if self.cut_because is not None:
            raise ConnectionAbortedError(self.cut_because)

    def wait(self, works: Sequence[Any]) -> None:
        for work in works:
            self.check()
            work.wait(timedelta(seconds=self.timeout))

    def send(self, ranks: list[int], tensor: torch.Tensor, tag: int = _TAG) -> list[Any]:
        self.check()
        return [self._pg.send([tensor], rank, tag) for rank in ranks]

    def recv(self, rank: int, tensor: torch.Tensor, tag: int = _TAG) -> list[Any]:
        self.check()
        return [self._pg.recv([tensor], rank, tag)]

    def send_numbers(self, ranks: list[int], *numbers: int) -> None:
        self.wait(self.send(ranks, torch.tensor(numbers, dtype=torch.int64, device=self.device)))

    def recv_now(self, rank: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.zeros(count, dtype=dtype, device=self.device)
        self.wait(self.recv(rank, tensor))
        return tensor.cpu()

    def recv_numbers(self, rank: int, count: int) -> list[int]:
        return self.recv_now(rank, count, torch.int64).tolist()


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    """A timeout is not passed over, since its operation is still posted."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, TimeoutError):
            raise


def _schedule(
    link: _Link, blobs: Sequence[manifest.Blob], tensors: Sequence[torch.Tensor]
) -> Iterator[tuple[frames.Frame, frames.Stage, int, int]]:
    """Each frame, its stage, its tag, and how many frames may be in flight once it is."""
    stages = [frames.Stage(tensors, link.device) for _ in range(_BUFFERS)]
    for number, frame in enumerate(frames.plan(blobs, _FRAME_BYTES)):
        stage, tag = stages[number % _BUFFERS], _TAG + number % _CONNECTIONS
        yield frame, stage, tag, _BUFFERS if stage.buffers(frame) else _FRAMES_IN_FLIGHT


def _send_frames(link: _Link, ranks: list[int], encoded: codec.Encoded) -> None:
    flying: deque[list[Any]] = deque()
    for frame, stage, tag, most in _schedule(link, encoded.blobs, encoded.tensors):
        while len(flying) >= most:
            link.wait(flying.popleft())
        flying.append(link.send(ranks, stage.gather(frame), tag))
    for works in flying:
        link.wait(works)
    link.send_numbers(ranks, _TRAILER)
    with _unless_gone():  # a joiner that has it all may leave first
        for rank in ranks:
            link.recv_numbers(rank, 1)


def _recv_frames(link: _Link, rank: int, decoder: Decoder, progress: Progress) -> None:
    flying: deque[tuple[list[Any], frames.Stage, frames.Frame]] = deque()

    def land() -> None:
        works, stage, frame = flying.popleft()
        link.wait(works)
        stage.scatter(frame)
        progress.add(frame.size_bytes)

    progress.begin()
    for frame, stage, tag, most in _schedule(link, decoder.blobs, decoder.tensors):
        while len(flying) >= most:
            land()
        flying.append((link.recv(rank, stage.space(frame), tag), stage, frame))
    while flying:
        land()
    if link.recv_numbers(rank, 1) != [_TRAILER]:
        raise BadStream("the state does not end where its manifest says")
    with _unless_gone():  # the state is whole, even if the donor has gone
        link.send_numbers([rank], 1)
