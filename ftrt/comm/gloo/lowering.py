"""Every collective in terms of those Gloo operations that can be polled and are always right.

Gloo reads a strided tensor as if it were dense, knows few dtypes, and has a reduce-scatter whose
wait cannot time out. So strided tensors are staged, data that is only moved goes as bytes, and
a reduce-scatter is an allreduce, as it is inside Gloo.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ftrt._torch import c10d
from ftrt.comm.group import Tensors, split_sizes


def _bytes(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_sparse or (
        tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    )


def _dense_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(
        tensor.detach()
    )


class Lowering:
    """Launches one collective: `works` are Gloo's, and `after` puts their results in place."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.works: list[Any] = []
        self.after: list[Callable[[], object]] = []
        self.outputs: Tensors = []
        """Our own views of what Gloo moves data into."""
        self.devices: set[torch.device] = set()
        """The accelerators that are written to."""
        self.peer: int | None = None

    def _target(self, tensor: Tensor) -> Tensor:
        """A dense tensor with the same contents, which ends up in `tensor`."""
        if not tensor.is_cpu:
            self.devices.add(tensor.device)
        if _is_dense(tensor):
            return tensor
        staged = _dense_copy(tensor)
        self.after.append(lambda: tensor.copy_(staged))
        return staged

    def _written(self, tensors: Tensors) -> Tensors:
        views = [_bytes(self._target(tensor).detach()) for tensor in tensors]
        self.outputs += views
        return views

    def _read(self, tensors: Tensors) -> Tensors:
        return [_bytes(t.detach() if _is_dense(t) else _dense_copy(t)) for t in tensors]

    def _reduce_scatter(self, output: Tensor, whole: Tensor, start: int, opts: Any) -> None:
        if output.dtype != whole.dtype:
            raise ValueError(f"the output is {output.dtype} but the input is {whole.dtype}")
        self.allreduce_coalesced([whole], opts)
        share = whole[start : start + output.numel()].view(output.shape)
        self.after.append(lambda: output.copy_(share))

    def allreduce(self, tensors: Tensors, opts: Any) -> None:
        self.works.append(self._backend.allreduce([self._target(t) for t in tensors], opts))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> None:
        options = c10d.AllreduceOptions()
        options.reduceOp = opts.reduceOp
        for tensor in tensors:
            self.allreduce([tensor], options)

    def reduce(self, tensors: Tensors, opts: Any) -> None:
        # Gloo's own leaves partial sums in the other ranks' tensors.
        is_root = self._backend.rank() == opts.rootRank
        if not 0 <= opts.rootRank < self._backend.size():
            raise ValueError(f"the root {opts.rootRank} is not a rank of the group")
        self.allreduce_coalesced(tensors if is_root else [_dense_copy(t) for t in tensors], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> None:
        self.works.append(self._backend.broadcast(self._written(tensors), opts))

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> None:
        written = [self._written(tensors) for tensors in outputs]
        self.works.append(self._backend.allgather(written, self._read(inputs), opts))

    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> None:
        size = self._backend.size()
        for output, share in zip(self._written(outputs), self._read(inputs), strict=True):
            if len(output) != size * len(share):
                raise ValueError(f"the output must be {size} times the size of the input")
            shares = list(output.view(size, len(share)))
            self.outputs += shares
            self.works.append(self._backend.allgather([shares], [share], opts))

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> None:
        written = [self._written(tensors) for tensors in outputs]
        self.works.append(self._backend.gather(written, self._read(inputs), opts))

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> None:
        read = [self._read(tensors) for tensors in inputs]
        self.works.append(self._backend.scatter(self._written(outputs), read, opts))

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> None:
        rank, size = self._backend.rank(), self._backend.size()
        for output, shares in zip(outputs, inputs, strict=True):
            if len(shares) != size or shares[rank].numel() != output.numel():
                raise ValueError(f"needs {size} inputs, and this rank's of the output's size")
            whole = torch.cat([share.detach().reshape(-1) for share in shares])
            self._reduce_scatter(output, whole, sum(s.numel() for s in shares[:rank]), opts)

    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> None:
        rank, size = self._backend.rank(), self._backend.size()
        for output, whole in zip(outputs, inputs, strict=True):
            if whole.numel() != size * output.numel():
                raise ValueError(f"the input must be {size} times the size of the output")
            self._reduce_scatter(output, _dense_copy(whole).view(-1), rank * output.numel(), opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> None:
        read, first_copy = self._read(inputs), len(self.after)
        written = self._written(outputs)
        sizes = [len(part) for part in written]
        arrived = written[0].new_empty(sum(sizes))
        self.alltoall_base(arrived, torch.cat(read), sizes, [len(part) for part in read], opts)
        self.after.insert(
            first_copy, lambda: list(map(Tensor.copy_, written, arrived.split(sizes)))
        )

    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any,
    ) -> None:
        def byte_counts(tensor: Tensor, rows: list[int]) -> list[int]:
            rows = split_sizes(tensor, rows, self._backend.size())
            return [n * tensor.shape[1:].numel() * tensor.element_size() for n in rows]

        splits = byte_counts(output, output_rows), byte_counts(input, input_rows)
        buffers = *self._written([output]), *self._read([input])
        self.works.append(self._backend.alltoall_base(*buffers, *splits, opts))

    def barrier(self, opts: Any) -> None:
        self.works.append(self._backend.barrier(opts))

    def _set_peer(self, peer: int) -> None:
        if peer == self._backend.rank() or not 0 <= peer < self._backend.size():
            raise ValueError(f"{peer} is not another rank of this group of {self._backend.size()}")
        self.peer = peer

    def send(self, tensors: Tensors, peer: int, tag: int) -> None:
        self._set_peer(peer)
        for data in self._read(tensors):
            self.works.append(self._backend.send([data.cpu()], peer, tag))

    def recv(self, tensors: Tensors, peer: int, tag: int) -> None:
        self._set_peer(peer)
        first_copy = len(self.after)
        for data in self._written(tensors):
            arrived = data if data.is_cpu else torch.empty_like(data, device="cpu")
            if arrived is not data:
                self.after.insert(first_copy, functools.partial(data.copy_, arrived))
            self.works.append(self._backend.recv([arrived], peer, tag))
