"""One schedule from one seed, with no Hypothesis in the way."""

import gc
import random
import time
from collections import Counter

from tests.simulator.faults import FAULTS, MOMENTS, inject
from tests.simulator.loops import LOOPS
from tests.simulator.world import Shape, World


def random_shape(rng):
    replicas = rng.choice((2, 2, 2, 3, 3, 3, 3, 4, 5))
    return Shape(
        replicas,
        ranks=rng.choice((1, 1, 1, 2, 2, 3)) if replicas < 4 else 1,
        min_replicas=rng.choice((1, replicas // 2 + 1, rng.randint(1, replicas))),
        sync=rng.random() < 0.2,
        init_sync=rng.random() < 0.7,
        audit_every=rng.choice((0, 0, 1, 2)),
        peers_notice=rng.random() < 0.5,
        sharded=rng.random() < 0.5,
        heals_use_group=rng.random() < 0.3,
        odd_steps=rng.random() < 0.3,
        loop=rng.choice([*LOOPS, "shares", "shares", "shares"]),
        interlude_every=rng.choice((0, 0, 0, 2, 3)),
        interlude_s=rng.choice((0.0, 0.0, 0.5)),
    )


def run_schedule(seed, trace=None, shape=None):
    """Returns what the schedule covered. Raises if a promise is broken."""
    rng = random.Random(f"schedule {seed}")
    world = World(shape or random_shape(rng), seed, trace)
    world.log(world.shape)
    size = len(world.processes)
    world.work(rng.randrange(30 * size))
    # Few kinds of fault in one schedule, so that each kind meets itself and the others.
    kinds = rng.choices(list(FAULTS), list(FAULTS.values()), k=rng.randint(2, 10))
    for _ in range(rng.randint(2, 16)):
        if rng.random() < 0.4:
            world.work(15 * size, until=rng.choice(MOMENTS))
        inject(world, rng.choice(kinds), rng.randrange(60))
        world.work(rng.randrange(rng.choice((1, 4, 16)) * size))
    world.counts["commits among faults"] = world.counts["commits"]
    world.recover()
    return world.counts


def run_batch(seeds):
    totals, reached, failures = Counter(), Counter(), {}
    began = time.process_time()
    gc.set_threshold(50_000)  # a world is one big cycle, which lives until its schedule ends
    for seed in seeds:
        gc.collect(0)  # the last one, while it is still in the cache
        try:
            counts = run_schedule(seed)
        except Exception as error:
            failures[seed] = f"{type(error).__name__}: {error}"
        else:
            totals.update(counts)
            reached.update(name for name, count in counts.items() if count)
    return totals, reached, failures, time.process_time() - began
