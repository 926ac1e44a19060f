"""The lighthouse's CPU with many replicas: that of its whole process.

The first row has the messages that training sends, heartbeats included. In the others each replica
is a `LighthouseClient`, which both libraries have and training does not use.
"""

import contextlib
import importlib
import json
import os
import resource
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil

from benchmarks import crowd, harness
from benchmarks.harness import Row

PATIENCE = timedelta(minutes=5)
VIEWERS = 20
DESCRIPTORS_PER_CLIENT = 4


def _coordination(library: str):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return importlib.import_module("ftrt.coord" if library == "ftrt" else "torchft.coordination")


def _lighthouse(library: str, replicas: int, defaults: bool = False) -> None:
    # Clients send no heartbeats, and one process needs seconds to get through thousands of them.
    patience_ms = int(PATIENCE.total_seconds() * 1000)
    timeouts = {"join_timeout_ms": patience_ms, "heartbeat_timeout_ms": patience_ms}
    server = _coordination(library).LighthouseServer(
        "127.0.0.1:0", replicas, **{} if defaults else timeouts
    )
    address, url = f"http://127.0.0.1:{server.address().rpartition(':')[2]}", None
    if library == "ftrt":
        from ftrt.coord.monitor.dashboard import Dashboard

        url = Dashboard(address, "127.0.0.1:0").url
    print(json.dumps([address, url]), flush=True)
    sys.stdin.read()


def _clients(library: str, replicas: int, rounds: int, address: str, pid: int) -> None:
    """Prints the lighthouse's CPU seconds, the wall seconds and its user seconds for a round."""
    client_type, lighthouse = _coordination(library).LighthouseClient, psutil.Process(pid)
    marks = []
    line = threading.Barrier(
        replicas, lambda: marks.append((*lighthouse.cpu_times()[:2], time.perf_counter()))
    )

    def replica(index: int, client) -> None:
        def ask(step: int):
            host = f"host-{index}.example"
            return client.quorum(
                f"replica_{index}", PATIENCE, f"http://{host}:29512", f"{host}:29500", step, 8
            )

        ask(0)
        line.wait()
        for step in range(1, rounds + 1):
            quorum = ask(step)
        line.wait()
        if index == 0:
            assert [member.step for member in quorum.participants] == [rounds] * replicas

    def fail(failure) -> None:
        print(json.dumps(repr(failure.exc_value)), flush=True)
        os._exit(1)

    threading.excepthook = fail
    threading.stack_size(512 << 10)
    with ThreadPoolExecutor(8) as pool:
        clients = list(pool.map(lambda _: client_type(address, PATIENCE), range(replicas)))
    threads = [threading.Thread(target=replica, args=pair) for pair in enumerate(clients)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    user, system, wall = ((end - start) / rounds for start, end in zip(*marks, strict=True))
    print(json.dumps([user + system, wall, user]))
    sys.stdout.flush()
    os._exit(0)


def _managers(library: str, replicas: int, steps: int, address: str, pid: int) -> None:
    _coordination(library)
    times = psutil.Process(pid).cpu_times
    print([crowd.cpu_a_second(address, replicas, steps, lambda: sum(times()[:2]))], flush=True)
    os._exit(0)


@contextlib.contextmanager
def _worker(library: str, function, *args):
    call = f"from benchmarks import scale; scale.{function.__name__}{(library, *args)!r}"
    with subprocess.Popen(
        [sys.executable, "-c", call],
        env=harness.environment(library),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # torchft logs every request
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _answer(process: subprocess.Popen) -> list:
    answer = json.loads(process.stdout.readline() or '"it ended"')
    if isinstance(answer, str):
        raise RuntimeError(f"{process.args[-1]} failed: {answer}")
    return answer


def _view(url: str, stop: threading.Event) -> None:
    """What an open page does."""
    request = urllib.request.Request(f"{url}status.json", headers={"Accept-Encoding": "gzip"})
    while not stop.wait(0.5):
        with urllib.request.urlopen(request) as response:
            response.read()


def measure(library: str, replicas: int, rounds: int, viewers: int = 0) -> list[float]:
    """The lighthouse's CPU seconds, the wall seconds and its user seconds for a round."""
    stop = threading.Event()
    with _worker(library, _lighthouse, replicas) as lighthouse:
        address, url = _answer(lighthouse)
        threads = [threading.Thread(target=_view, args=(url, stop)) for _ in range(viewers)]
        for thread in threads:
            thread.start()
        with _worker(library, _clients, replicas, rounds, address, lighthouse.pid) as clients:
            try:
                return _answer(clients)
            finally:
                stop.set()
                for thread in threads:
                    thread.join()


def training_row(steps: int) -> Row:
    with _worker("ftrt", _lighthouse, 1000, True) as lighthouse:
        address, _ = _answer(lighthouse)
        with _worker("ftrt", _managers, 1000, steps, address, lighthouse.pid) as managers:
            (cpu,) = _answer(managers)
    measure = "Lighthouse CPU for each second of 1,000 replicas that train at a step a second"
    return Row(measure, _ms(cpu), "one core", f"{cpu:.3f}", "at most 80 ms", cpu <= 0.08)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"


def run(quick: bool = False) -> list[Row]:
    rows, ours = [training_row(5 if quick else 20)], {}
    effort = 10_000 if quick else 25_000
    for replicas, factor, their_rounds in [(256, 4, 10), (1000, 15, 3)][: 1 if quick else 2]:
        ours[replicas] = measure("ftrt", replicas, effort // replicas)
        cpu, theirs = ours[replicas][0], measure("torchft", replicas, their_rounds)[0]
        rows.append(
            Row(
                f"Lighthouse CPU for a round of {replicas:,} `LighthouseClient`s",
                _ms(cpu),
                f"torchft {_ms(theirs)}",
                f"1/{theirs / cpu:.0f}",
                f"at most 1/{factor}",
                cpu * factor <= theirs,
            )
        )
    if quick:
        return rows
    alone, watched = ours[1000][1], measure("ftrt", 1000, effort // 1000, VIEWERS)[1]
    rows.append(
        Row(
            f"Time for a round of 1,000 clients with {VIEWERS} dashboards open",
            _ms(watched),
            f"none open {_ms(alone)}",
            f"{watched / alone:.2f}",
        )
    )
    name = "Lighthouse CPU for a round of 4,096 clients"
    if 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096 * DESCRIPTORS_PER_CLIENT + 100:
        return [*rows, Row(name, "not run: `ulimit -Hn` is too low")]
    largest = measure("ftrt", 4096, 25)
    for label, column in [(name, 0), ("Of that, outside the kernel", 2)]:
        cpu, linear = largest[column], ours[1000][column] * 4.096
        rows.append(
            Row(label, _ms(cpu), f"4.096 rounds of 1,000: {_ms(linear)}", f"{cpu / linear:.2f}")
        )
    rows[-2].target = "linear: at most 1.5"
    rows[-2].met = largest[0] <= 1.5 * 4.096 * ours[1000][0]
    return rows


if __name__ == "__main__":
    harness.main(run)
