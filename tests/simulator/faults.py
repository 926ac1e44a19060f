"""Everything that can go wrong. Each fault takes the world and a number that picks its victim."""

from ftrt.coord.messages import (
    Abort,
    Ask,
    Compute,
    Deal,
    Drain,
    Export,
    Handover,
    Hello,
    Interlude,
    Leave,
    LeaveAt,
    Probe,
    Receive,
    Review,
    Send,
    SitOut,
    Train,
    Vote,
)
from tests.simulator.network import CLOSED, Pipe

MOMENTS = (
    *(Hello, Ask, Train, SitOut, Export, Send, Receive, Vote, Abort),
    *(Leave, LeaveAt, Handover, Interlude, Deal, Probe, Compute, Review),
)
"""A schedule can hold its next fault back until one of these has just arrived."""

FAULTS = {}
"""Each fault, with how often a seeded schedule picks it."""


def fault(weight):
    def register(function):
        FAULTS[function] = weight
        return function

    return register


def on(victims, weight=2):
    """A fault that happens to one of `victims(world)`, if there is any."""

    def register(function):
        def strike(world, pick):
            if found := victims(world):
                near = [victim for victim in found if victim in just_involved(world)]
                found = near if near and pick % 2 else found
                victim = found[pick // 2 % len(found)]
                world.log(f"    to {victim}")
                function(world, victim)

        strike.__name__ = function.__name__
        return fault(weight)(strike)

    return register


def just_involved(world):
    """Half of all faults strike where something has just happened."""
    moved = world.moved
    if isinstance(moved, Pipe):
        return moved, moved.back, moved.reader, moved.back.reader
    return (moved,)


def inject(world, function, pick):
    world.log(f"FAULT {function.__name__}")
    world.counts[f"fault: {function.__name__}"] += 1
    function(world, pick)


def processes(world):
    return world.processes


def leaders(world):
    return [process for process in world.processes if process.index == 0]


def joiners(world):
    behind = [process for process in world.processes if not process.commits]
    return behind or world.processes


def pipes(world):
    return [pipe for pipe in world.pipes if pipe.open]


@on(processes)
def crash(world, process):
    process.die()


@on(leaders, weight=1)
def power_cut(world, leader):
    for process in leader.replica.ranks:
        if not process.dead:
            process.die(silently=True)


@fault(6)
def restart(world, pick):
    dead = [replica for replica in world.replicas if not replica.alive] or world.replicas
    world.start(dead[pick % len(dead)].slot, resume=pick % 5 == 4)


@on(leaders, weight=1)
def leave(world, leader):
    leader.replica.stop_at = leader.weights.step + 1


@on(leaders, weight=1)
def end_of_job(world, leader):
    for replica in world.replicas:
        replica.stop_at = leader.weights.step + 2


@on(processes, weight=3)
def sigterm(world, process):
    process.sigterm(world.rng.choice(("signal", "handler")))


@fault(2)
def sigterm_everywhere(world, pick):
    for process in world.processes:
        process.sigterm("signal" if pick % 3 else "handler")


@on(leaders, weight=1)
def dismiss(world, leader):
    lighthouse = world.lighthouse
    if not lighthouse.dead and leader.replica.key in lighthouse.machine.job.members:
        lighthouse.order(leader.replica.key, Drain("operator"))


@fault(1)
def second_job(world, pick):
    world.start(pick % world.shape.replicas, job="another job")


@on(processes, weight=3)
def freeze(world, process):
    process.frozen, process.gil_held_until = True, None


@on(processes, weight=1)
def hold_gil(world, process):
    process.frozen = True
    process.gil_held_until = world.now + world.rng.choice((1, 3, 6))


@on(processes)
def stuck_thread(world, process):
    process.stuck_until = world.now + world.rng.choice((1, 3, 6, 12))


@on(processes, weight=3)
def cut_control(world, process):
    process.cut = True


@on(leaders)
def partition(world, leader):
    leader.cut = leader.replica.unreachable = True


@on(leaders)
def cut_data(world, leader):
    leader.replica.unreachable = True
    leader.replica.answers_probes = world.rng.random() < 0.3


@on(processes, weight=4)
def wake(world, process):
    process.frozen = process.cut = process.replica.unreachable = False


@fault(4)
def mend(world, pick):
    world.mend()


@fault(3)
def long_wait(world, pick):
    until = world.now + 1 + pick % 5
    while world.now < until:
        world.work(10)
        world.tick()


@on(pipes, weight=5)
def break_connection(world, pipe):
    pipe.connection.sever(world.rng, world.rng.choice(([], [pipe], [pipe, pipe.back])))


@on(pipes, weight=3)
def delay(world, pipe):
    pipe.held_until = world.now + world.rng.choice((0.5, 1.0, 1.5))


@on(pipes, weight=3)
def repeat(world, pipe):
    if pipe.last is not None and CLOSED not in pipe.queue:
        pipe.queue.insert(world.rng.randint(0, len(pipe.queue)), pipe.last)


@fault(3)
def redial(world, pick):
    world.dial()


@fault(2)
def kill_lighthouse(world, pick):
    world.kill_lighthouse(silently=pick % 4 == 3)


@fault(4)
def restart_lighthouse(world, pick):
    world.restart_lighthouse()


@fault(2)
def freeze_lighthouse(world, pick):
    world.lighthouse.frozen = not world.lighthouse.frozen


@fault(1)
def newcomers_first(world, pick):
    """A restarted lighthouse hears only from fresh replicas."""
    for leader in leaders(world):
        leader.cut = True
    world.restart_lighthouse()
    for slot in range(world.shape.min_replicas):
        world.start((slot + pick) % world.shape.replicas)


@on(leaders, weight=1)
def shrink_only(world, leader):
    leader.replica.shrink_only = not leader.replica.shrink_only


@on(processes)
def corrupt(world, process):
    if world.shape.audit_every:
        process.damage = world.rng.randrange(1, 1 << 30)
        # The audit cannot always tell which replica is the damaged one.
        for replica in world.replicas:
            replica.has_excuse = True


@on(leaders, weight=2)
def change_pace(world, leader):
    leader.replica.batch_s = world.rng.choice((0.05, 0.1, 0.3))


@on(leaders, weight=4)
def bad_device(world, leader):
    replica = leader.replica
    if (replica.sick_in_pass or 0) < min(process.passes for process in replica.ranks):
        replica.sick_in_pass = max(process.passes for process in replica.ranks) + 1


def _mishap(name, victims, weight):
    def happen(world, process):
        process.mishap, process.chronic = name, False

    happen.__name__ = name.replace(" ", "_")
    on(victims, weight)(happen)


_mishap("error", processes, 2)
_mishap("collective", processes, 5)
_mishap("logged loss", processes, 1)
_mishap("skip", processes, 2)
_mishap("impatience", processes, 3)
_mishap("no heal", processes, 2)
_mishap("work", leaders, 1)
_mishap("load", joiners, 1)
_mishap("export", processes, 1)
_mishap("transfer", joiners, 3)
_mishap("slow transfer", joiners, 1)


@on(processes, weight=1)
def chronic_failure(world, process):
    process.mishap, process.chronic = world.rng.choice(("error", "collective", "transfer")), True
    process.replica.has_excuse = True
