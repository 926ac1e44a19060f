import functools

import pytest


@pytest.fixture
def run(run):
    """Here no replica may die unless the test says so."""
    run.job = functools.partial(run.job, deaths=0)
    return run
