import contextlib

import pytest

import ftrt
from tests.train.data.plotted import Job


@pytest.fixture
def plotted(processes, monkeypatch):
    return lambda ranks=1: Job(processes, monkeypatch, ranks)


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda **state: stack.enter_context(ftrt.Manager(state=state))
