"""The libraries take seconds to import, so one process does that and forks all the others."""

import gc
import importlib
import traceback

import pytest

from ftrt.coord import LighthouseServer
from tests.support.processes import Processes, listen, tell

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def _serve():
    jobs = importlib.import_module("tests.integrations.transformers.jobs")
    gc.freeze()  # the Trainer collects garbage, which would copy the libraries into each fork
    while True:
        args, options = listen()
        try:
            tell((jobs.run(*args, **options), None))
        except Exception:
            tell((None, traceback.format_exc()))


@pytest.fixture(scope="session")
def forker():
    with Processes() as processes:
        yield processes.start(_serve, env=OFFLINE)


class Runs:
    """Runs a function of `scripts.py`, and gives what each of its processes returned."""

    def __init__(self, forker, directory):
        self._forker, self.directory, self._jobs = forker, directory, 0

    def _run(self, script, folder, arguments, **options):
        (self.directory / folder).mkdir(exist_ok=True)
        self._forker.say(((script, self.directory / folder, arguments), options))
        results, error = self._forker.hear(timeout=115)
        assert error is None, error
        return results

    def stock(self, script, folder="stock", **arguments):
        (result,) = self._run(script, folder, arguments)
        return result

    def job(self, script, replicas=3, ranks=1, folder="job", deaths=0, **arguments):
        self._jobs += 1
        server = LighthouseServer("127.0.0.1:0", min_replicas=1)
        job = {"FTRT_LIGHTHOUSE": server.address(), "FTRT_JOB": f"job{self._jobs}"}
        try:
            shape = {"replicas": replicas, "ranks": ranks, "deaths": deaths}
            return self._run(script, folder, arguments, job=job, **shape)
        finally:
            server.shutdown()


@pytest.fixture
def run(forker, tmp_path):
    return Runs(forker, tmp_path)
