"""Two replicas train through a kill, and must end where one process of plain PyTorch does."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn

import ftrt
from benchmarks.gpu import reference
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.ranks import HOST, Here, Rank, Ranks, require
from benchmarks.gpu.reference import INNER_STEPS, KILLED_AT, STEPS
from ftrt.ckpt import HTTPTransport, PGTransport
from ftrt.comm.store import connect_store

_AUDIT_EVERY = 2
_STEADY_STEP = STEPS - 2
"""After the heal, and with no audit or checkpoint."""
_CHECKPOINT_EVERY = 2


@dataclass(frozen=True)
class Job:
    algorithm: str
    """ddp, hsdp, diloco or local_sgd."""
    fp8: bool = False
    heals_over_group: bool = False
    offload: bool = False
    from_disk: bool = False
    """Both replicas are killed, and resume from a checkpoint."""
    survivor_alone: bool = False
    """The killed replica does not return."""
    mends: bool = False
    """With the loader. One replica gives NaN, joins again, and is killed for good."""

    @property
    def ranks(self) -> int:
        return 2 if self.algorithm == "hsdp" else 1

    @property
    def min_replicas(self) -> int:
        return 1 if self.survivor_alone or self.mends else 2

    def __call__(self, machine: Machine) -> str:
        if self.survivor_alone:
            os.environ["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"] = "10"
        with Ranks(machine, 2 * self.ranks) as ranks:
            replicas = [[rank.result() for rank in own] for own in _through_a_kill(ranks, self)]
        return _judge(self, replicas)


@dataclass
class _Result:
    shards: list[Tensor]
    first_step: int
    waits_before_vote: list[str]
    waits_at_vote: list[str]


def _through_a_kill(ranks: Ranks, job: Job) -> list[list[Rank]]:
    """The replicas that are alive at the end."""
    lighthouse, address = ranks.lighthouse(job.min_replicas)
    os.environ["FTRT_REPLICAS"] = "2"

    def start(replica: int, restarted: bool) -> list[Rank]:
        store = ranks.store() if job.ranks > 1 else None
        places = [_Place(address, store, replica, rank, restarted) for rank in range(job.ranks)]
        return [ranks.start(replica * job.ranks + p.rank, _rank, job, p) for p in places]

    first, second = start(0, False), start(1, False)
    for rank in first + second:
        rank.hear()
    if job.from_disk:
        due = KILLED_AT // _CHECKPOINT_EVERY * _CHECKPOINT_EVERY
        while not (ranks.machine.directory / "checkpoints" / f"step-{due:08}").exists():
            time.sleep(0.01)
        for rank in first + second:
            rank.kill()
        return [start(0, True), start(1, True)]
    if job.survivor_alone:  # so that NCCL meets the dead peer before anyone is told
        lighthouse.signal(signal.SIGSTOP)
    for rank in first:
        rank.resume()
    for rank in second:
        rank.kill()
    if job.mends:
        return [first]
    if not job.survivor_alone:
        return [first, start(1, True)]
    time.sleep(1)
    lighthouse.signal(signal.SIGCONT)
    for rank in first:
        rank.hear()
    time.sleep(0 if ranks.machine.simulated else 30)  # PyTorch's monitor would end it by now
    for rank in first:
        rank.resume()
    return [first]


def _judge(job: Job, replicas: list[list[_Result]]) -> str:
    models = [
        torch.cat(
            [torch.cat(parts).view(-1) for parts in zip(*(r.shards for r in own), strict=True)]
        )
        for own in replicas
    ]
    require(models[0].equal(models[-1]), "the replicas' parameters differ")
    error = reference.error_of(models[0], job.algorithm, job.survivor_alone)
    bound = 0.05 if job.fp8 else 0.002
    require(error < bound, f"the parameters are off by {error:.1e} of their change, over {bound}")
    if job.from_disk:
        require(replicas[0][0].first_step, "the job began anew, and not from its checkpoint")
    for result in (result for own in replicas for result in own):
        waits = result.waits_before_vote + result.waits_at_vote
        if job.algorithm in ("diloco", "local_sgd"):
            require(len(waits) <= 3, f"a sync makes the host wait at {waits}")
        elif not job.offload:
            once = not result.waits_before_vote and len(waits) <= 1
            require(once, f"a steady step makes the host wait at {waits}")
    return f"off plain PyTorch by {error:.0e} of the parameters' change"


@dataclass(frozen=True)
class _Place:
    lighthouse: str
    store: str | None
    replica: int
    rank: int
    restarted: bool


def _rank(here: Here, job: Job, place: _Place) -> _Result:
    # Not the default stream, which every new thread has: that would hide a missing wait.
    with torch.Stream(here.device), contextlib.ExitStack() as stack:
        model = reference.new_model().to(here.device)
        if job.algorithm == "hsdp":
            _shard(here, job, place, model)
            stack.callback(dist.destroy_process_group)
        inner = reference.inner_optimizer(model, job.algorithm)
        manager = stack.enter_context(_manager(here, job, place, model, inner))
        if job.from_disk:
            ftrt.Checkpointer(manager, here.machine.directory / "checkpoints", _CHECKPOINT_EVERY)
        with torch.no_grad():  # the heal must wait for this in the donor, and in the joiner
            here.machine.stall()
            for parameter in model.parameters():
                parameter.mul_(0 if place.restarted else 1)
        result = _Result([], manager.current_step(), [], [])
        train = _train_apart if job.algorithm in ("diloco", "local_sgd") else _train_together
        train = _train_shares if job.mends else train
        stops = set() if place.restarted else {KILLED_AT}
        stops |= {STEPS - 1} if job.survivor_alone else set()
        for step in train(here, job, place, manager, model, inner, result):
            if step in stops:
                stops.remove(step)
                manager.wait_quorum()  # so all have finished the step before
                here.pause()
        shards = (p.to_local() if job.algorithm == "hsdp" else p for p in model.parameters())
        result.shards = [shard.detach().cpu().clone() for shard in shards]
        return result


def _shard(here: Here, job: Job, place: _Place, model: nn.Sequential) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    store = dist.PrefixStore("script", connect_store(place.store, 60))
    dist.init_process_group(
        here.machine.backend, store=store, rank=place.rank, world_size=job.ranks
    )
    mesh = dist.device_mesh.init_device_mesh(here.device.type, (job.ranks,))
    policy = CPUOffloadPolicy() if job.offload else OffloadPolicy()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, offload_policy=policy)


def _manager(
    here: Here, job: Job, place: _Place, model: nn.Module, inner: torch.optim.Optimizer
) -> ftrt.Manager:
    group, timeout = here.machine.group(), timedelta(seconds=60)
    if job.heals_over_group:
        transport = PGTransport(group, timeout, here.device if here.machine.nccl else "cpu")
    else:
        transport = HTTPTransport(timeout, num_chunks=3)
    return ftrt.Manager(
        group,
        state={"model": model, "inner": inner},
        min_replica_size=job.min_replicas,
        checkpoint_transport=transport,
        audit_every=_AUDIT_EVERY,
        lighthouse_addr=place.lighthouse,
        replica_id=f"replica_{place.replica}",
        hostname=HOST,
        rank=place.rank,
        world_size=job.ranks,
        store_addr=HOST,
        store_port=int(place.store.rpartition(":")[2]) if place.store else None,
    )


def _train_together(here, job, place, manager, model, inner, result) -> Iterator[int]:
    """Yields each attempt's step between its forward and backward passes."""
    if job.algorithm == "hsdp":
        model = ftrt.replicate(manager, model)
    else:
        model = ftrt.DistributedDataParallel(manager, model, should_quantize=job.fp8)
    optimizer, waits = ftrt.Optimizer(manager, inner), here.machine.host_waits
    while manager.current_step() < STEPS:
        before = len(waits())
        optimizer.zero_grad()
        manager.wait_quorum()  # a heal changes the step, and with it the batch
        step = manager.current_step()
        loss = reference.loss(model, here.device, step, place.replica, place.rank)
        yield step
        loss.backward()
        voting = len(waits())
        if optimizer.step() and step == _STEADY_STEP:
            result.waits_before_vote, result.waits_at_vote = (
                waits()[before:voting],
                waits()[voting:],
            )


def _train_shares(here, job, place, manager, model, inner, result) -> Iterator[int]:
    """Yields each batch's step between its forward and backward passes."""
    wrap = ftrt.replicate if job.algorithm == "hsdp" else ftrt.DistributedDataParallel
    model, optimizer, count = wrap(manager, model), ftrt.Optimizer(manager, inner), 2 * job.ranks
    for share in ftrt.ElasticLoader(manager, range(STEPS * count), 1, count, shuffle=False):
        optimizer.zero_grad()
        step = manager.current_step()
        for _ in share:
            loss = reference.loss(model, here.device, step, *divmod(share.index, job.ranks))
            yield step
            (loss * (torch.nan if (step, place.replica) == (1, 1) else 1)).backward()
        require(optimizer.step() or place.replica, f"step {step} was dropped, and not mended")


def _train_apart(here, job, place, manager, model, inner, result) -> Iterator[int]:
    """Yields the number of the sync that is due, before each round of inner steps."""
    if job.algorithm == "diloco":
        outer = reference.outer_optimizer(model, job.algorithm)
        options = {"should_quantize": job.fp8, "fragment_sync_delay": 1}
        cycle = ftrt.DiLoCo(manager, [model], inner, outer, INNER_STEPS + 1, **options)
    else:
        cycle = ftrt.LocalSGD(manager, model, inner, INNER_STEPS + 1)
    with cycle:
        while (step := manager.current_step()) < STEPS:
            yield step
            before = len(here.machine.host_waits())
            for index in range(INNER_STEPS):
                inner.zero_grad()
                reference.loss_apart(model, here.device, step, place.replica, index).backward()
                inner.step()
            # One more runs beside DiLoCo's reduction. With no gradient it changes nothing, so a
            # sync that is repeated after it gives the same result.
            inner.zero_grad(set_to_none=False)
            inner.step()
            if step == _STEADY_STEP - 1:  # the next sync's round is part of this one
                result.waits_at_vote = here.machine.host_waits()[before:]
