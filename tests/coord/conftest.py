import pytest

from tests.coord.serving import Bench


@pytest.fixture
def bench():
    with Bench() as started:
        yield started
