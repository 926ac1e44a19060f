"""What a state may hold."""

import pathlib
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from torch.optim import lr_scheduler as lr

from ftrt.ckpt import HTTPTransport, frames, tree
from ftrt.ckpt.codec import UnsupportedState
from tests.ckpt.states import LONG, assert_same


@pytest.fixture(scope="module")
def move():
    transport = HTTPTransport()

    def move(state, into=None):
        transport.send_checkpoint([1], 0, state, LONG)
        transport.prepare_receive(into, lambda _: None)
        return transport.recv_checkpoint(0, transport.metadata(), 0, LONG)

    yield move
    transport.shutdown()


def test_plain_values_keep_their_types(move):
    state = OrderedDict(
        counter=Counter("abca"),
        defaults=[defaultdict(dict, a={}), defaultdict(None)],
        keys={1: 1, (2, "x"): 2, None: 3, b"k": 4, 1.5: 5, torch.float16: 6, np.int64(7): 7},
        containers=[(), {1, 2}, frozenset("a"), range(1, 9, 2), slice(1, None), deque([1], 5)],
        numbers=[True, -(2**200), 2**64, 2**63 - 1, float("-inf"), -0.0, 1j],
        text=["", "naïve", "\udc80", "x" * 70_000, b"\0" * 70_000, bytearray(b"a")],
        torch=[torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
        path=pathlib.Path("a/b"),
        numpy=[np.float64(1), np.bool_(True), np.str_("ab"), np.array(3), np.arange(9)[::2]],
        records=np.zeros(2, [("a", ">i4"), ("b", "f8", (2,))]),
        readonly=np.frombuffer(b"abcd", np.uint16),
    )
    assert_same(move(state), state)


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
ARRAYS = hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
TREES = st.recursive(
    KEYS | st.floats() | ARRAYS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=10,
)


@settings(max_examples=60)
@given(TREES)
def test_any_tree_round_trips(move, state):
    assert_same(move(state), state)


@settings(max_examples=60)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.randoms(use_true_random=True))
def test_any_strides_on_either_side_across_frames(shape, rng):
    def strided():
        order = rng.sample(range(len(shape)), len(shape))
        step = rng.randint(1, 2)
        base = torch.randn([shape[dim] * step for dim in order])
        base = base[(slice(None, None, step),) * len(shape)]
        return base.permute([order.index(dim) for dim in range(len(shape))])

    state, own = [strided(), strided()], [strided(), strided()]
    source, target = frames.Stage(state), frames.Stage(own)
    for frame in frames.plan([tree.blob_of(tensor) for tensor in state], rng.choice([112, 1024])):
        target.space(frame).copy_(source.gather(frame))
        target.scatter(frame)
    assert_same(own, state)


def test_random_generators_continue_where_they_were(move):
    python, legacy, modern = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
    generator = torch.Generator().manual_seed(4)

    def draw():
        sample = torch.rand((), generator=generator).item()
        return python.gauss(0, 1), legacy.randn(), modern.random(), sample

    draw()
    got = move(
        [python.getstate(), legacy.get_state(), modern.bit_generator.state, generator.get_state()]
    )
    expected = draw()
    python.setstate(got[0])
    legacy.set_state(got[1])
    modern.bit_generator.state = got[2]
    generator.set_state(got[3])
    assert draw() == expected


SCHEDULERS = [
    lambda o: lr.LambdaLR(o, lambda step: 1 / (step + 1)),
    lambda o: lr.MultiplicativeLR(o, lambda step: 0.9),
    lambda o: lr.StepLR(o, 2),
    lambda o: lr.MultiStepLR(o, [2, 4, 4]),
    lambda o: lr.ExponentialLR(o, 0.9),
    lambda o: lr.PolynomialLR(o),
    lambda o: lr.CosineAnnealingLR(o, 9),
    lambda o: lr.CosineAnnealingWarmRestarts(o, 2),
    lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range"),
    lambda o: lr.OneCycleLR(o, 0.1, 9),
    lambda o: lr.ReduceLROnPlateau(o, patience=1),
    lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ConstantLR(o)], [4]),
    lambda o: lr.ChainedScheduler([lr.LinearLR(o), lr.StepLR(o, 2)]),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
]


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_training_continues_bit_for_bit(move, schedule):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        optim = torch.optim.AdamW(model.parameters())
        return model, optim, schedule(optim), torch.amp.GradScaler("cpu", growth_interval=2)

    def train(model, optim, scheduler, scaler):
        for _ in range(3):
            optim.zero_grad()
            scaler.scale(model(torch.eye(3)).pow(3).sum()).backward()
            scaler.step(optim)
            scaler.update()
            scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceLROnPlateau))

    def export(objects):
        return [item.state_dict() for item in objects]

    donor, joiner = build(), build()
    train(*donor)
    for item, state in zip(joiner, move(export(donor), export(joiner)), strict=True):
        item.load_state_dict(state)
    train(*donor)
    train(*joiner)
    assert_same(export(joiner), export(donor))


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (print, "only pickle"),
        (namedtuple("Pair", "a b")(1, 2), "Pair.*only pickle"),
        (np.array([None]), "only pickle"),
        (defaultdict(lambda: 1), "only pickle"),
        (torch.empty(1, device="meta"), "meta device"),
        (torch.nn.UninitializedParameter(), "only pickle"),
        ({torch.zeros(1): 1}, "tensor as a key"),
        (cycle(), "contains itself"),
    ],
)
def test_anything_else_is_an_error_that_names_its_key(move, value, reason):
    with pytest.raises(UnsupportedState, match=rf"state\['a'\]\[3\].*{reason}"):
        move({"a": {3: value}})


def test_both_ends_agree_on_the_depth_limit(move):
    state = 1
    for _ in range(64):
        state = [state]
    assert move(state) == state
    with pytest.raises(UnsupportedState, match="limit of 64"):
        move([state])


def test_the_manifest_limit_is_met_on_the_donor(move):
    with pytest.raises(UnsupportedState, match="keep long lists in tensors"):
        move(["x" * 60_000] * 1200)
