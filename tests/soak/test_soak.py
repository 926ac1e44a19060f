"""The short soak: each kind of fault, and faults on top of a recovery."""

import pytest

from tests.soak import faults
from tests.soak.conductor import Soak


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("size", "ranks"), [(4, 1), (3, 2)], ids=["DDP", "HSDP"])
def test_real_faults_leave_the_weights_and_losses_of_one_process(tmp_path, size, ranks):
    with Soak(tmp_path, size, ranks, seed=0) as soak:
        for first, moment in ((faults.freeze, "mending"), (faults.drain, "joining")):
            for _ in range(20):  # the kill can come too late
                soak.episode(first, faults.kill, moment)
                if soak.during()[moment]:
                    break
        soak.episode(faults.nan)
        if faults.partition in soak.weights:
            soak.episode(faults.partition)
        outcome = soak.finish()
    assert outcome.hits.keys() == {kind.__name__ for kind in soak.weights}
    assert outcome.during["mending"] and outcome.during["joining"]
