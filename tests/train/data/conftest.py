import pytest

from tests.train.data.plotted import Job


@pytest.fixture
def plotted(processes, monkeypatch):
    return lambda ranks=1: Job(processes, monkeypatch, ranks)
