"""A trainer takes seconds to import, so one process does that, and forks all the others."""

import functools
import itertools
import traceback

import pytest

from ftrt.coord import LighthouseServer
from tests.integrations import jobs
from tests.support.processes import Processes, listen, tell

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def _serve():
    while True:
        try:
            tell((jobs.run(**listen()), None))
        except Exception:
            tell((None, traceback.format_exc()))


@pytest.fixture(scope="session")
def forker_for():
    with Processes() as processes:
        yield functools.cache(lambda package: processes.start(_serve, env=OFFLINE))


class Runs:
    """Runs a function of the `scripts.py` beside the test, and gives what its processes return."""

    def __init__(self, forker, module, directory):
        self._module = module
        self._forker, self.directory, self._numbers = forker, directory, itertools.count()

    def _run(self, script, folder, options, **shape):
        (folder := self.directory / folder).mkdir(exist_ok=True)
        self._forker.say(
            {"script": f"{self._module}:{script}", "folder": folder, "options": options, **shape}
        )
        results, error = self._forker.hear(timeout=115)
        assert error is None, error
        return results

    def stock(self, script="fit", folder="stock", **options):
        return self._run(script, folder, options)[0]

    def job(self, script="fit", replicas=3, ranks=1, folder="job", deaths=None, **options):
        server = LighthouseServer("127.0.0.1:0", min_replicas=1)
        job = {"FTRT_LIGHTHOUSE": server.address(), "FTRT_JOB": f"job{next(self._numbers)}"}
        try:
            shape = {"replicas": replicas, "ranks": ranks, "deaths": deaths}
            return self._run(script, folder, options, job=job, **shape)
        finally:
            server.shutdown()


@pytest.fixture
def run(forker_for, request, tmp_path):
    package = request.module.__package__
    return Runs(forker_for(package), f"{package}.scripts", tmp_path)
