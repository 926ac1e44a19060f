"""StreamLoader's steps, its options, and what it makes of streams that cannot be taken over."""

import collections
import contextlib
import dataclasses
import io
import itertools
import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import get_worker_info

import ftrt
from ftrt.train.data.fingerprint import fingerprint
from tests.support.waiting import wait_until
from tests.train.data.streamed import Resumable, steps_of


class Run:
    """One replica whose batches are lists, and whose model only counts its updates."""

    def __init__(self, manager, make_stream, batch_size=2, lanes=2, state=None, **options):
        module = torch.nn.Linear(1, 1)
        inner = torch.optim.SGD(module.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(inner, 1)
        self.manager, self.model = manager, ftrt.DistributedDataParallel(manager, module)
        self.optimizer = ftrt.Optimizer(manager, inner, self.schedule)
        self._arguments = make_stream, batch_size, lanes
        self._options = {"num_workers": 0, "collate_fn": list} | options
        self.take_over(state)

    def take_over(self, state):
        """With a loader that has read nothing, from a state that has been on disk."""
        self.loader = ftrt.StreamLoader(self.manager, *self._arguments, **self._options)
        if state is not None:
            torch.save(state, file := io.BytesIO())
            self.loader.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    def __iter__(self):
        for share in self.loader:
            self.optimizer.zero_grad()
            samples = []
            for batch in share:
                samples += batch if share.weight else []
                self.model(torch.ones(1)).sum().backward()
            if self.optimizer.step():
                yield samples

    def steps(self, count=None):
        return list(itertools.islice(self, count))

    def steps_with_takeovers(self):
        steps = []
        while step := self.steps(1):
            steps += step
            self.take_over(self.loader.state_dict())
        return steps


@contextlib.contextmanager
def running(*arguments, **options):
    with ftrt.Manager() as manager:
        yield Run(manager, *arguments, **options)


@pytest.fixture
def run():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(running(*arguments, **options))


def counting(lane, lanes):
    return itertools.count(1000 * lane)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 14), min_size=1, max_size=4).filter(lambda sizes: max(sizes) > 2),
    st.integers(1, 3),
    st.sampled_from([0, 1, 2, 5, 6, 100]),
    st.booleans(),
    st.sampled_from([iter, Resumable]),
)
def test_each_sample_comes_once_however_often_the_lanes_are_taken_over(
    sizes, batch_size, window, drop_last, kind
):
    lanes = [range(100 * lane, 100 * lane + size) for lane, size in enumerate(sizes)]
    arguments = lambda lane, _: kind(lanes[lane]), batch_size, len(lanes)
    with running(*arguments, shuffle_window=window, drop_last=drop_last) as run:
        steps = run.steps()
        run.take_over(None)
        assert run.steps_with_takeovers() == steps
    kept = [lane[: len(lane) - len(lane) % batch_size * drop_last] for lane in lanes]
    plain, span = steps_of(kept, batch_size), max(-(-window // batch_size), 1) * batch_size

    def by_window(step):
        return sorted((sample // 100, sample % 100 // span) for sample in step)

    assert list(map(by_window, steps)) == list(map(by_window, plain))
    assert len({sample for step in steps for sample in step}) == sum(map(len, kept))
    assert window > 1 or list(map(sorted, steps)) == plain


def test_the_shuffle_follows_the_seed_and_differs_between_lanes_and_windows(run):
    def orders(seed):
        steps = run(counting, 20, steps=2, shuffle_window=20, seed=seed).steps()
        return [tuple(s % 20 for s in step[at : at + 20]) for step in steps for at in (0, 20)]

    assert orders(0) == orders(0) and len({*orders(0), *orders(1), tuple(range(20))}) == 9


@pytest.mark.parametrize("shuffle_window", [0, 6])
def test_lanes_that_all_give_the_same_samples_get_a_warning(run, caplog, shuffle_window):
    run(counting, shuffle_window=shuffle_window).steps(2)
    assert "same samples" not in caplog.text
    run(lambda lane, lanes: range(20), lanes=3, shuffle_window=shuffle_window).steps(2)
    assert caplog.text.count("each would be trained 3 times") == 1


def test_steps_ends_an_endless_stream_and_may_grow(run):
    first = run(counting, steps=2)
    assert len(first.loader) == len(first.steps()) == 2
    state = first.loader.state_dict()
    assert run(counting, steps=3, state=state).steps() == [[4, 5, 1004, 1005]]
    with pytest.raises(TypeError, match="steps="):
        len(run(counting).loader)
    with pytest.raises(ValueError, match="has shuffle_window=0, but this one has 4"):
        run(counting, shuffle_window=4, state=state)
    with pytest.raises(ValueError, match="of another kind"):
        ftrt.ElasticLoader(first.manager, [0], 1, 1).load_state_dict(state)


@pytest.mark.parametrize("window", [0, 10])
def test_a_takeover_reads_no_more_late_than_early(run, window):
    def samples_read(position):
        reads = []
        stream = lambda *_: Resumable(range(10**6), lambda n: reads.append(n) or n)  # noqa: E731
        job = run(stream, lanes=1, shuffle_window=window)
        job.steps(position)
        job.take_over(job.loader.state_dict())
        reads.clear()
        job.steps(1)
        return len(reads)

    assert samples_read(102) == samples_read(12) <= max(2 * window, 6)


def test_with_one_lane_the_script_may_step_inside_the_inner_loop(run):
    job, seen = run(lambda *_: range(5), lanes=1), []
    for share in job.loader:
        for batch in share:
            job.optimizer.zero_grad()
            job.model(torch.ones(1)).sum().backward()
            seen += batch * job.optimizer.step()
    assert seen == [0, 1, 2, 3, 4]


def test_a_lane_is_opened_once_while_others_end(run):
    opened = collections.Counter()
    run(lambda lane, _: opened.update([lane]) or range(4 + 2 * lane), lanes=4).steps()
    assert opened == {0: 1, 1: 1, 2: 1, 3: 1}


def test_a_step_whose_lanes_all_turn_out_to_have_ended_updates_nothing(run):
    failures = [OSError("the connection broke")]

    def make_stream(lane, lanes):
        yield from (0, 1)
        if failures:
            raise failures.pop()

    job = run(make_stream, lanes=1)
    assert job.steps(1) == [[0, 1]]
    weight = job.model.module.weight.clone()
    assert job.steps() == [] and job.loader.state_dict()["position"] == 2
    assert job.schedule.last_epoch == 1 and job.model.module.weight.equal(weight)


def test_a_stream_that_breaks_once_is_opened_again(run, caplog):
    failures = {7}

    def read(sample):
        if sample in failures:
            raise OSError(f"the connection broke at {failures.pop()}")
        return sample

    steps = run(lambda *_: Resumable(range(10), read), lanes=1).steps()
    assert steps == steps_of([range(10)]) and "second try" in caplog.text


class Buffered(Resumable):
    """Its state leaves out what it has read ahead."""

    def __iter__(self):
        samples = super().__iter__()
        while buffer := list(itertools.islice(samples, 5)):
            yield from buffer


@pytest.mark.parametrize(
    "make_stream",
    [lambda *_: Buffered(range(99)), lambda *_: iter(lambda: os.urandom(4), None)],
    ids=["a buffer", "no seed"],
)
def test_a_stream_that_does_not_repeat_itself_fails_in_its_first_steps(run, make_stream):
    job = run(make_stream, on_bad_batch="skip")
    with pytest.raises(ValueError, match=r"batch 1 of lane 0 .* does not repeat itself"):
        job.steps(3)


def test_a_resumed_stream_that_has_shrunk_is_an_error(run):
    first = run(counting)
    first.steps(5)
    with pytest.raises(ValueError, match="does not repeat itself"):
        run(lambda lane, _: range(1000 * lane, 3), state=first.loader.state_dict()).steps()


class Stateful(Resumable):
    def __init__(self, extra):
        super().__init__(range(9))
        self.extra = extra

    def state_dict(self):
        return super().state_dict() | {"extra": self.extra}

    def load_state_dict(self, state):
        np.testing.assert_equal(state["extra"], self.extra)
        super().load_state_dict(state)


def test_a_state_may_hold_arrays_and_generators_states(run):
    extra = random.Random(0).getstate(), np.random.default_rng(0).bit_generator.state, np.eye(99)
    steps = run(lambda *_: Stateful(extra), lanes=1).steps_with_takeovers()
    assert steps == steps_of([range(9)])


class Rewinding:
    def __init__(self):
        self.at, self.read = 0, 0

    def __next__(self):
        self.at, self.read = self.at + 1, self.read + 1
        return self.at

    def __iter__(self):
        return self

    state_dict, load_state_dict = Resumable.state_dict, Resumable.load_state_dict


def test_the_state_may_be_the_iterators(run):
    iterators = []

    class Stream:
        def __iter__(self):
            iterators.append(Rewinding())
            return iterators[-1]

    assert run(lambda *_: Stream(), lanes=1, steps=9).steps_with_takeovers()[-1] == [17, 18]
    assert max(iterator.read for iterator in iterators) == 6


@pytest.mark.parametrize(
    ("make_stream", "options", "message"),
    [
        (range(4), {}, "takes a function"),
        (lambda *_: None, {}, "must give an iterable, not NoneType"),
        (lambda *_: (), {}, "nothing to train on"),
        (lambda *_: [0], {"drop_last": True}, "no lane has a full batch"),
        (lambda *_: Stateful(object()), {}, r"plain data.*\['extra'\]"),
        (lambda *_: Stateful(bytes(2**20)), {}, "the limit is 1048576"),
        (counting, {"lanes": 2**14 + 1}, "batches_per_step"),
        (counting, {"steps": 0}, "steps"),
        (counting, {"shuffle_window": -1}, "shuffle_window"),
        (counting, {"shuffle": True}, "use shuffle_window"),
        (counting, {"epochs": 2}, "takes no epochs"),
        (counting, {"sampler": [0]}, "takes no sampler"),
        (counting, {"workers": 2}, "workers"),
    ],
)
def test_bad_arguments_and_streams_are_named(run, make_stream, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(make_stream, **options).steps(1)


def augmented(lane, lanes):
    assert get_worker_info() is None
    for _ in range(8):
        yield random.random() + np.random.rand() + torch.rand(()).item()


def with_noise(samples):
    return [sample + random.random() for sample in samples]


def draws():
    runs = []
    for workers, takeovers in ((0, False), (0, True), (2, False)):
        with running(augmented, lanes=3, num_workers=workers, collate_fn=with_noise) as run:
            runs.append(run.steps_with_takeovers() if takeovers else run.steps())
    wait_until(lambda: not multiprocessing.active_children())
    return runs


def test_randomness_depends_on_no_takeover_and_no_worker(processes):
    first, *others = processes.start(draws).result()
    assert others == [first, first] and len({sample for step in first for sample in step}) == 24


def overlapping():
    furthest = multiprocessing.Value("i", 0)

    def make_stream(lane, lanes):
        for furthest.value in range(12):
            yield furthest.value

    with ftrt.Manager() as manager:
        run = Run(manager, make_stream, lanes=1)
        run.loader = ftrt.StreamLoader(manager, make_stream, 2, 1, collate_fn=list)
        steps = run.steps(1)
        wait_until(lambda: furthest.value >= 7, what="the batches of the next steps")
        run.take_over(run.loader.state_dict())
        return steps + run.steps()


def test_by_default_a_worker_reads_ahead_and_its_cursors_do_not_count(processes):
    assert processes.start(overlapping).result() == steps_of([range(12)])


def losing_a_worker():
    with running(lambda *_: Resumable(range(20)), lanes=1, num_workers=1) as run:
        steps = run.steps(2)
        (worker,) = multiprocessing.active_children()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or PyTorch raises at once, wherever we are
        worker.kill()
        worker.join()
        return steps + run.steps()


def test_a_worker_that_has_died_is_replaced(processes):
    assert processes.start(losing_a_worker).result() == steps_of([range(20)])


def failing_in_a_worker():
    def read(sample):
        if sample == 5:
            raise FileNotFoundError("shard 7")
        return sample

    raises = pytest.raises(FileNotFoundError, match=r"(?s)shard 7.*in read.*step 2 has")
    with running(lambda *_: Resumable(range(9), read), num_workers=1) as run, raises:
        run.steps()


def test_a_workers_error_arrives_with_its_type_and_traceback(processes):
    processes.start(failing_in_a_worker).result()


@dataclasses.dataclass
class Record:
    value: object


class Plain:
    def __init__(self, value):
        self.value, self._handle = value, os.urandom(4)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: [0, 2**70, n],
        lambda n: {"ids": [1, n], 3: "\ud800"},
        lambda n: {f"word {n}", "other"},
        lambda n: torch.full((2, 3), n, dtype=torch.bfloat16).T,
        lambda n: (torch.tensor(n), torch.empty(0)),
        lambda n: np.array([None, n]),
        lambda n: np.arange(n, 9)[::2],
        lambda n: collections.UserDict(text=str(n)),
        Record,
        Plain,
    ],
)
def test_a_fingerprint_follows_the_values(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))
