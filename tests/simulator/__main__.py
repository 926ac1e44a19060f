"""The long mode: python -m tests.simulator --schedules N --seed S, or --replay SEED."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulator.schedule import run_batch, run_schedule


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first schedule")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run them in")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print one schedule's trace")
    options = parser.parse_args(arguments)
    if options.schedules < 1 or options.jobs < 1:
        parser.error("--schedules and --jobs must be at least 1")
    if options.replay is not None:
        run_schedule(options.replay, trace=print)
        return 0

    seeds = range(options.seed, options.seed + options.schedules)
    batches = [seeds[start : start + 250] for start in range(0, len(seeds), 250)]
    totals, reached, failures, cpu_s = Counter(), Counter(), {}, 0.0
    with ProcessPoolExecutor(options.jobs) as pool:
        for done, (counts, hit, failed, spent_s) in enumerate(pool.map(run_batch, batches), 1):
            totals, reached, cpu_s = totals + counts, reached + hit, cpu_s + spent_s
            failures |= failed
            for seed, error in failed.items():
                print(f"seed {seed}: {error}", flush=True)
            if done % 40 == 0:
                print(f"{done * 250} schedules so far", file=sys.stderr, flush=True)
    print(f"{'':32}{'in all':>12}{'schedules':>12}")
    for name in sorted(totals):
        print(f"{name:32}{totals[name]:12}{reached[name]:12}")
    each_ms = 1000 * cpu_s / len(seeds)
    print(f"{len(seeds)} schedules, {len(failures)} failed, {each_ms:.1f} ms of CPU each")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
