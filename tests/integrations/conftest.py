"""A trainer takes seconds to import, so one process does that, and forks all the others."""

import itertools
import traceback

import pytest

from ftrt.coord import LighthouseServer
from tests.integrations import jobs
from tests.support.processes import Processes, listen, tell


def _serve():
    while True:
        try:
            tell((jobs.run(**listen()), None))
        except Exception:
            tell((None, traceback.format_exc()))


@pytest.fixture(scope="session")
def forker():
    with Processes() as processes:
        yield processes.start(_serve)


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
        results, error = self._forker.hear(timeout=110)
        assert error is None, error
        return results

    def stock(self, script="fit", folder="stock", **options):
        return self._run(script, folder, options)[0]

    def job(self, script="fit", folder="job", replicas=3, ranks=1, **options):
        server = LighthouseServer("127.0.0.1:0", min_replicas=1)
        job = {"FTRT_LIGHTHOUSE": server.address(), "FTRT_JOB": f"job{next(self._numbers)}"}
        try:
            return self._run(script, folder, options, job=job, replicas=replicas, ranks=ranks)
        finally:
            server.shutdown()


@pytest.fixture
def run(forker, request, tmp_path):
    return Runs(forker, f"{request.module.__package__}.scripts", tmp_path)
