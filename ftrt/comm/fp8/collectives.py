"""Allreduce and reduce-scatter that send FP8: the arguments, and who gets which values."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ftrt import _args
from ftrt.comm import streams
from ftrt.comm.fp8.pipeline import BRIEF_TILES, Pipeline, chunk_tiles
from ftrt.comm.group import ProcessGroup
from ftrt.comm.managed import ManagedProcessGroup
from ftrt.comm.work import Work
from ftrt.errors import ConfigError
from ftrt.kernels.format import DTYPES, Piece, blocks_for, blocks_in, cut, lay_out, tiles_for


def allreduce_quantized(
    tensors: Sequence[Tensor],
    opts: Any,
    process_group: ProcessGroup,
    sync_stream: torch.Stream | None = None,
    *,
    divisor: int | None = None,
) -> Work:
    """Sum or average `tensors` over the group, in place. Every rank ends with the same bits.

    `opts` is a `ReduceOp` or an options object with one. On an accelerator the kernels run on
    `sync_stream`, or on a stream of their own, after what the current stream holds now. `divisor`
    replaces the group's size in an average.
    """
    tensors = _listed(tensors)
    check_quantizable(tensors, opts)
    if isinstance(process_group, ManagedProcessGroup):
        if divisor is not None:
            raise ConfigError("a managed group takes no divisor: its manager counts contributors")
        op = dist.ReduceOp.AVG if _averages(opts) else dist.ReduceOp.SUM
        manager: Any = process_group._manager
        return Work.all([manager.allreduce(tensor, True, op) for tensor in tensors], tensors)
    divisor = _divisor(opts, process_group, divisor)
    size = process_group.size()

    def job() -> None:
        if size == 1 and divisor == 1:
            return
        with _writable(tensors, unshared_with=[]) as flats:
            if size == 1:
                for flat in flats:
                    flat.div_(divisor)
                return
            pieces = lay_out(flats)
            whole = tiles_for(blocks_in(pieces))
            if size == 2 and 0 < whole <= BRIEF_TILES:
                Pipeline(process_group, opts, [cut(pieces, [whole])] * 2, divisor).swap()
                return
            chunks = chunk_tiles(-(-whole // size), size)
            runs = cut(pieces, [tiles for tiles in chunks for _ in range(size)])
            shares = [runs[rank::size] for rank in range(size)]
            Pipeline(process_group, opts, shares, divisor).allreduce()

    return _start(job, tensors, process_group, sync_stream)


def reduce_scatter_quantized(
    output: Tensor,
    inputs: Sequence[Tensor],
    opts: Any,
    process_group: ProcessGroup,
    sync_stream: torch.Stream | None = None,
) -> Work:
    """Sum or average `inputs` over the group, and leave this rank's rows of each in `output`.

    Each input's first dimension counts as padded with zeros to a multiple of the group's size;
    `allocate_reduce_scatter_output` makes a fitting output. Otherwise like `allreduce_quantized`.
    """
    inputs = _listed(inputs)
    check_quantizable([output], opts)
    _check_readable([output, *inputs])
    divisor = _divisor(opts, process_group, None)
    size = process_group.size()
    counts = [shape.numel() // size for shape in get_padded_sizes(inputs, size)]
    if output.numel() != sum(counts):
        raise ConfigError(
            f"output has {output.numel()} values, but a rank of {size} gets {sum(counts)} from "
            "these inputs; allocate_reduce_scatter_output makes the right one"
        )

    def job(group: ProcessGroup) -> None:
        # A manager's spares follow its `size` contributors. They add zeros and get rank 0's rows.
        owners = [rank if rank < size else 0 for rank in range(group.size())]
        flats = [_flat(tensor)[: None if group.rank() < size else 0] for tensor in inputs]
        with _writable([output], unshared_with=flats) as (result,):
            parts = result.split(counts) if counts else ()
            if len(owners) == 1:
                for part, flat in zip(parts, flats, strict=True):
                    part.copy_(flat)
                return
            chunks = chunk_tiles(tiles_for(sum(map(blocks_for, counts))), len(owners))
            shares = [cut(_rows_of(owner, flats, counts), chunks) for owner in owners]
            Pipeline(group, opts, shares, divisor).reduce_scatter(cut(lay_out(parts), chunks))

    def start(group: ProcessGroup) -> Work:
        return _start(lambda: job(group), [output], group, sync_stream)

    if isinstance(process_group, ManagedProcessGroup):
        return process_group._manager.ftrt_runtime.collective(start, [output])
    return start(process_group)


def get_padded_sizes(tensors: Sequence[Tensor], world_size: int) -> list[torch.Size]:
    """Each shape with its rows rounded up to a multiple of `world_size`; a vector is a column."""
    world_size = _args.whole("world_size", world_size, 1)
    shapes = [t.shape if t.dim() > 1 else (t.numel(), 1) for t in _listed(tensors)]
    return [torch.Size((rows + -rows % world_size, *rest)) for rows, *rest in shapes]


def allocate_reduce_scatter_output(
    tensors: Sequence[Tensor], world_size: int
) -> tuple[Tensor, list[torch.Size]]:
    """A flat output for `reduce_scatter_quantized` of `tensors`, and their padded shapes."""
    tensors = _listed(tensors)
    if not tensors:
        raise ConfigError("a reduce-scatter needs at least one tensor")
    _check_readable(tensors)
    shapes = get_padded_sizes(tensors, world_size)
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    count = sum(shape.numel() for shape in shapes) // world_size
    return torch.zeros(count, dtype=dtype, device=tensors[0].device), shapes


def check_quantizable(tensors: Sequence[Tensor], op: Any) -> None:
    """Raise `ConfigError` unless `tensors` can be reduced in place with `op` through FP8."""
    _averages(op)
    _check_readable(tensors)
    for tensor in tensors:
        spans = zip(tensor.shape, tensor.stride(), strict=True)
        if tensor.numel() and any(length > 1 and stride == 0 for length, stride in spans):
            raise ConfigError("an expanded tensor cannot hold a result: clone it first")


def _check_readable(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or (
            type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        ):
            raise ConfigError(f"FP8 collectives take plain tensors, not {type(tensor).__name__}")
        if tensor.dtype not in DTYPES:
            raise ConfigError(
                f"FP8 collectives take float32, bfloat16 and float16, not {tensor.dtype}"
            )
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise ConfigError("FP8 collectives take dense tensors, not sparse, nested or meta ones")
        if tensor.device != tensors[0].device:
            raise ConfigError(
                f"an FP8 collective takes one device, not {tensors[0].device} and {tensor.device}"
            )


def _averages(opts: Any) -> bool:
    op = getattr(opts, "reduceOp", opts)
    op = getattr(op, "op", op)
    if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        raise ConfigError(f"FP8 collectives can SUM or AVG, not {getattr(op, 'name', repr(op))}")
    return bool(op == dist.ReduceOp.AVG)


def _divisor(opts: Any, group: ProcessGroup, given: int | None) -> int:
    if not isinstance(group, ProcessGroup):
        raise ConfigError(f"FP8 collectives need an ftrt process group, not {group!r}")
    if given is not None:
        given = _args.whole("divisor", given, 1)
    return (given or group.size()) if _averages(opts) else 1


def _listed(tensors: Sequence[Tensor] | Tensor) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_neg().contiguous().view(-1)


def _rows_of(rank: int, flats: list[Tensor], counts: list[int]) -> list[Piece]:
    return [
        Piece(flat[rank * count : (rank + 1) * count], blocks_for(count))
        for flat, count in zip(flats, counts, strict=True)
    ]


@contextlib.contextmanager
def _writable(tensors: list[Tensor], unshared_with: list[Tensor]) -> Iterator[list[Tensor]]:
    """Flat stand-ins, copied only where need be.

    Early chunks are written before late ones are read, so none may share memory with another.
    """
    flats = [_flat(tensor) for tensor in tensors]
    spans = sorted(
        (flat.data_ptr(), flat.data_ptr() + flat.nbytes)
        for flat in flats + unshared_with
        if flat.numel()
    )
    if any(before[1] > after[0] for before, after in itertools.pairwise(spans)):
        flats = [flat.clone() for flat in flats]
    yield flats
    for tensor, flat in zip(tensors, flats, strict=True):
        if flat.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(flat.view(tensor.shape))


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def _start(
    job: Callable[[], None],
    written: list[Tensor],
    group: ProcessGroup,
    stream: torch.Stream | None,
) -> Work:
    device = written[0].device if written else torch.device("cpu")
    ready, side = None, None
    if device.type != "cpu":
        ready = torch.accelerator.current_stream(device).record_event()
        side = stream or _side_stream(device)

    def run() -> list[Tensor]:
        if error := group.errored():
            raise error
        try:
            with torch.inference_mode(), streams.on_stream(side):
                if side is not None and ready is not None:
                    side.wait_event(ready)
                job()
        except BaseException:
            group.abort()  # the other ranks would wait for the rounds that remain
            raise
        finally:
            # Then the result is good on any stream, and an abort has no late writes.
            if side is not None:
                side.record_event().synchronize()
        return written

    return group._run_in_order(run, device)
