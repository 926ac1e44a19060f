"""Each fault is a generator: it strikes, yields, and then waits for its effect and undoes itself.

Its second value is when it hit, or None if it turns out not to have.
"""

import contextlib
import signal
import time

from tests.soak import training
from tests.soak.job import HEARTBEAT_TIMEOUT_S


def kill(job, replica, chance):
    rank = chance.choice(replica.ranks)
    replica.struck = True
    _send([rank], signal.SIGKILL)
    at = time.monotonic()
    yield
    rank.process.join()
    yield _replace(job, replica, at if rank.process.exitcode == -signal.SIGKILL else None)


def drain(job, replica, chance):
    replica.struck = True
    _send(_some_ranks(replica, chance), signal.SIGTERM)
    at = time.monotonic()
    yield
    job.wait(lambda: not any(r.process.is_alive() for r in replica.ranks), "end of a drain")
    endings = {rank.result() for rank in replica.ranks}
    assert endings <= {"exit 143", "retired"}, endings
    yield _replace(job, replica, at if endings == {"exit 143"} else None)


def freeze(job, replica, chance):
    ranks = _some_ranks(replica, chance)
    _send(ranks, signal.SIGSTOP)
    at, step = time.monotonic(), job.step()
    yield
    _await_steps_since(job, step)
    _send(ranks, signal.SIGCONT)
    yield at if replica.alive else None


def partition(job, replica, chance):
    """From the other replicas, and mostly from the lighthouse too."""
    hosts = range(job.size + (chance.random() < 0.7))
    others = [host for host in hosts if host != replica.index]
    job.network.set_links([replica.index], others, up=False)
    at, step = time.monotonic(), job.step()
    yield
    _await_steps_since(job, step)
    job.network.set_links([replica.index], others, up=True)
    yield at if replica.alive else None


def nan(job, replica, chance):
    since = time.monotonic()
    replica.poisonings += 1
    _send([chance.choice(replica.ranks)], training.POISON)
    yield

    def poisoned():
        return next((news for news in replica.news(since) if news.kind == "poisoned"), None)

    job.wait(lambda: poisoned() or not replica.alive, "NaN")
    if news := poisoned():
        job.wait(lambda: job.step() >= news.step, "commit of the step with the NaN")
    yield news and news.at


def restart_lighthouse(job, chance):
    job.lighthouse.kill()
    time.sleep(chance.uniform(0, 0.2))
    job.start_lighthouse()


def freeze_lighthouse(job, chance):
    job.lighthouse.signal(signal.SIGSTOP)
    time.sleep(chance.uniform(0.3, 1.6) * HEARTBEAT_TIMEOUT_S)
    job.lighthouse.signal(signal.SIGCONT)


WEIGHTS = {kill: 7, drain: 4, nan: 4, freeze: 3, partition: 2}
ENDING = (kill, drain, nan)
"""These can end their victim."""
SUDDEN = (kill, freeze, partition, nan)
"""These leave a step to mend."""
OUTAGES = (restart_lighthouse, freeze_lighthouse)


def _some_ranks(replica, chance):
    return chance.sample(replica.ranks, chance.randint(1, len(replica.ranks)))


def _send(ranks, number):
    for rank in ranks:
        if rank.process.is_alive():
            with contextlib.suppress(ProcessLookupError):  # it has just been retired
                rank.signal(number)


def _replace(job, replica, hit_at):
    job.restart(replica.index)
    return hit_at


def _await_steps_since(job, step):
    """One may have committed unreported, and one more may need nothing further from the victim."""
    job.wait(lambda: job.step() > step + 2, "step without the victim")
