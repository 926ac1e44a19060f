"""A slow replica gets fewer batches, and the result does not change."""

from tests.train.data.plotted import Rows, Script, assert_plain, batches_at, dropped, outcomes


def test_a_slow_replica_gets_fewer_batches(plotted):
    job = plotted()
    results = outcomes(*job.start(*(Script(rows=Rows(7), batch_s=s) for s in (0.0, 0.05, 0.0))))
    assert_plain(results, steps=7)
    assert not any(map(dropped, results))
    assert list(map(len, batches_at(0, results))) == [4, 4, 4]
    fast, slow, other = map(len, batches_at(6, results))
    assert 1 <= slow < 4 and fast + slow + other == 12
    assert "r1" in job.events("quota")[0].text
