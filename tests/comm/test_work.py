import threading
from datetime import timedelta

import pytest

from ftrt.comm.work import Work
from tests.support.waiting import in_threads, wait_until


def fail():
    raise TimeoutError("too slow")


def test_finish_runs_once_on_the_waiting_thread():
    threads = []
    work = Work(lambda: threads.append(threading.current_thread()) or 5)
    assert not threads
    assert work.wait() and work.result() == 5 and work.is_completed()
    assert in_threads(4, lambda _: work.get_future().wait()) == [5] * 4
    assert threads == [threading.current_thread()]


def test_callbacks_run_in_order_change_type_and_are_done_when_wait_returns():
    for _ in range(100):
        go, seen = threading.Event(), []
        work = Work(lambda go=go: go.wait() and 2)
        last = (
            work.get_future()
            .then(lambda future: str(future.value() * 3))
            .then(lambda future, seen=seen: seen.append(future.value()) or seen)
        )
        go.set()
        work.wait()
        assert seen == ["6"] and last.done()


def test_a_callback_may_wait_on_its_own_work():
    go = threading.Event()
    work = Work(go.wait)
    chained = work.get_future().then(lambda _: work.result())
    go.set()
    assert chained.wait() is True


def test_an_error_reaches_every_waiter():
    work = Work(fail)
    for wait in (work.get_future().wait, work.wait, work.result, work.block_current_stream):
        with pytest.raises(TimeoutError, match="too slow"):
            wait()
    assert isinstance(work.exception(), TimeoutError) and not work.is_success()


def test_a_wait_that_times_out_leaves_the_work_running():
    go = threading.Event()
    work = Work(go.wait)
    with pytest.raises(TimeoutError, match="still running"):
        work.wait(timedelta(milliseconds=5))
    assert not work.is_completed()
    go.set()
    wait_until(work.is_completed)
    assert work.wait(timedelta(seconds=1))


def test_all_ends_only_after_every_part():
    ended = []
    work = Work.all([Work(fail), Work(lambda: ended.append(True))])
    with pytest.raises(TimeoutError):
        work.wait()
    assert ended
    assert Work.all([Work.done(1)], "value").result() == "value"
