"""The reconfigurable process group, and the one list of collectives."""

# PyTorch's stubs overload every collective in ways that a Python group cannot repeat.
# mypy: disable-error-code="override, assignment"

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ftrt._torch import c10d, world
from ftrt.comm import registry
from ftrt.comm.work import Work

Tensors = list[Tensor]

IN_PLACE = frozenset({"allreduce", "allreduce_coalesced", "broadcast", "reduce", "send"})
"""The collectives that read their first argument. All but `send` write to it."""

OPTION_FIELDS = ("reduceOp", "rootRank", "rootTensor")


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to the tensors in it, through lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_tensors(function, item) for item in value]
    return value


def split_sizes(buffer: Tensor, given: list[int], ranks: int) -> list[int]:
    """An all-to-all's rows for each rank, which are equal if none are given."""
    if not given and len(buffer) % ranks:
        raise ValueError(f"{len(buffer)} rows do not divide among the ranks")
    return given or [len(buffer) // ranks] * ranks


def tensors_in(value: Any) -> Tensors:
    found: Tensors = []
    map_tensors(found.append, value)
    return found


def copy_options(options: Any) -> Any:
    copy = type(options)()
    for name in OPTION_FIELDS:
        if hasattr(options, name):
            setattr(copy, name, getattr(options, name))
    return copy


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _options(kind: Callable[[], Any], given: Any) -> Any:
    """An options object from itself, a `ReduceOp`, a root's rank or None."""
    if given is None:
        return kind()
    if hasattr(given, "timeout"):
        if type(given) is kind or not hasattr(given, "reduceOp"):
            return given
        given = given.reduceOp
    options = kind()
    if isinstance(given, int):
        options.rootRank = given
    else:
        options.reduceOp = given
    return options


class ProcessGroup(dist.ProcessGroup):
    """A `torch.distributed` process group whose members can change.

    Every collective ends in `_run(name, *args)`, where `name` is a method of both this class and
    PyTorch's, `args[0]` is what it writes (and the value of its `Work`), and options are objects.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._rank = rank
        self._size = size
        self._name = ""
        self._description = "undefined"
        registry.add_ranks(self)

    def _run(self, name: str, *args: Any) -> Work:
        raise NotImplementedError(f"{type(self).__name__} has no {name}")

    def _run_in_order(self, job: Callable[[], Any], device: torch.device | None = None) -> Work:
        """Run `job`, which issues collectives, after every earlier call and before every later."""
        work = Work(job, device=device)
        with contextlib.suppress(Exception):  # raised again to whoever waits
            work.wait()
        return work

    def _needs_confirming(self) -> bool:
        """Whether a peer's abort can end a collective here with garbage and no error."""
        return False

    def _confirm(self) -> None:
        """Wait for every earlier collective, and raise unless all ranks got their true results.

        If `_needs_confirming`, this is a collective itself, which all ranks call before they rely
        on those results. Otherwise it does nothing.
        """

    def configure(
        self,
        store_addr: str,
        replica_id: str,
        rank: int,
        world_size: int,
        quorum_id: int | None = None,
        group_rank: int | None = None,
        group_world_size: int | None = None,
        global_ranks: list[int] | None = None,
    ) -> None:
        """Drop the present members and meet the new ones at `store_addr`, `host:port/prefix`.

        All `world_size` members call this with the same prefix, which is never used again.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot be configured")

    def abort(self, errored: bool = True) -> None:
        """Fail what is in flight, a `configure` included. Safe from any thread, at any time.

        `errored` is torchft's, and is ignored.
        """

    def _explain_abort(self, cause: str) -> None:
        """Before `abort`: have the errors that follow from it name `cause`."""

    def _widen(self, connections: int) -> None:
        """Have later configurations open so many to each peer, if sends can choose one by tag."""

    def errored(self) -> Exception | None:
        """The first failure since the last `configure`."""
        return None

    def shutdown(self) -> None:
        """Abort what is in flight and release connections, threads and subprocesses."""

    def set_timeout(self, timeout: timedelta) -> None:
        """Set the time that later collectives and rendezvous may take."""

    def set_host(self, host: str) -> None:
        """Name the local address that later configurations listen on."""

    def register(self, name: str) -> Self:
        """Make this group known to `torch.distributed`, as functional collectives need."""
        self.unregister()
        registry.add_name(self, name, self.getBackendName())
        self._name = name
        return self

    def unregister(self) -> None:
        world.remove_name(self, self._name)
        self._name = ""

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    # What PyTorch's C++ asks of a Python group.

    def getRank(self) -> int:
        return self.rank()

    def getSize(self) -> int:
        return self.size()

    def getBackendName(self) -> str:
        return "ftrt"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # The collectives. `opts` may also be a ReduceOp, or a root's rank.

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        return self._run("allreduce", _listed(tensors), _options(c10d.AllreduceOptions, opts))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        opts = _options(c10d.AllreduceCoalescedOptions, opts)
        return self._run("allreduce_coalesced", tensors, opts)

    def reduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        return self._run("reduce", _listed(tensors), _options(c10d.ReduceOptions, opts))

    def broadcast(self, tensor_list: Tensor | Tensors, opts: Any = None) -> Work:
        return self._run("broadcast", _listed(tensor_list), _options(c10d.BroadcastOptions, opts))

    def allgather(
        self, output_tensors: list[Tensors], input_tensor: Tensors, opts: Any = None
    ) -> Work:
        opts = _options(c10d.AllgatherOptions, opts)
        return self._run("allgather", output_tensors, input_tensor, opts)

    def allgather_into_tensor_coalesced(
        self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None
    ) -> Work:
        opts = _options(c10d.AllgatherOptions, opts)
        return self._run("allgather_into_tensor_coalesced", output_tensors, input_tensors, opts)

    def gather(
        self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = None
    ) -> Work:
        opts = _options(c10d.GatherOptions, opts)
        return self._run("gather", output_tensors, input_tensors, opts)

    def scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None
    ) -> Work:
        opts = _options(c10d.ScatterOptions, opts)
        return self._run("scatter", output_tensors, input_tensors, opts)

    def reduce_scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None
    ) -> Work:
        opts = _options(c10d.ReduceScatterOptions, opts)
        return self._run("reduce_scatter", output_tensors, input_tensors, opts)

    def reduce_scatter_tensor_coalesced(
        self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None
    ) -> Work:
        opts = _options(c10d.ReduceScatterOptions, opts)
        return self._run("reduce_scatter_tensor_coalesced", output_tensors, input_tensors, opts)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        opts = _options(c10d.AllToAllOptions, opts)
        return self._run("alltoall", output_tensors, input_tensors, opts)

    def alltoall_base(
        self,
        output_buffer: Tensor,
        input_buffer: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        splits = (output_split_sizes or [], input_split_sizes or [])
        opts = _options(c10d.AllToAllOptions, opts)
        return self._run("alltoall_base", output_buffer, input_buffer, *splits, opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._run("barrier", _options(c10d.BarrierOptions, opts))

    def send(self, tensors: Tensors, dst_rank: int, tag: int = 0) -> Work:
        return self._run("send", tensors, dst_rank, tag)

    def recv(self, tensors: Tensors, src_rank: int, tag: int = 0) -> Work:
        return self._run("recv", tensors, src_rank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise NotImplementedError("a receive from any rank cannot be aborted: name the source")

    # Other spellings, among them those that PyTorch took up in 2.13.

    def broadcast_one(self, tensor: Tensor, root: int) -> Work:
        return self.broadcast([tensor], root)

    def allgather_coalesced(
        self, output_lists: list[Tensors], input_list: Tensors, opts: Any = None
    ) -> Work:
        works = [
            self.allgather([[outputs[index] for outputs in output_lists]], [tensor], opts)
            for index, tensor in enumerate(input_list)
        ]
        return Work.all(works, output_lists)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [input], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        opts = _options(c10d.GatherOptions, opts)
        if opts.rootRank != self.rank():
            return self.gather([], [input], opts)
        return self.gather([list(output.view(self.size(), *input.shape))], [input], opts)

    def all_gather_single_coalesced(self, *args: Any, **kwargs: Any) -> Work:
        return self.allgather_into_tensor_coalesced(*args, **kwargs)

    def reduce_scatter_single_coalesced(self, *args: Any, **kwargs: Any) -> Work:
        return self.reduce_scatter_tensor_coalesced(*args, **kwargs)

    def all_to_all_single(self, *args: Any, **kwargs: Any) -> Work:
        return self.alltoall_base(*args, **kwargs)

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single


def value_of(name: str, args: tuple[Any, ...]) -> list[Any]:
    """The value of a collective's `Work`: as in PyTorch, the list of what it wrote."""
    return [] if name == "barrier" else _listed(args[0])
