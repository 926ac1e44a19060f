import pytest

from ftrt.coord import LighthouseServer
from tests.support.jobs import Job


@pytest.fixture
def new_job(processes, tmp_path):
    return lambda **options: Job(processes, tmp_path, **options)


@pytest.fixture
def new_lighthouse():
    """Starts a lighthouse in this process, and returns its address."""
    servers = []

    def start(min_replicas=1, bind="127.0.0.1:0", **options):
        servers.append(LighthouseServer(bind, min_replicas, **options))
        return servers[-1].address()

    yield start
    for server in servers:
        server.shutdown()
