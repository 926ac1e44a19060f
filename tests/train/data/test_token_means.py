"""`share.weigh`, `record` and `means`, against one process that takes the mean over all tokens."""

import contextlib
import math
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import ftrt
from ftrt.comm import ProcessGroupWrapper
from tests.train import sharded_training as sharded
from tests.train.together import seeded, sgd, together

PAD, BATCH_SIZE, BATCHES = 0, 2, 5
LENGTHS = [8, 1, 0, 0, 3, 7, 2, 2, 8, 5, 1, 1, 6, 8, 4, 0, 2, 7, 0, 0, 3, 8, 1]
"""Steps of 5, 5 and 2 batches, so shares are uneven or padded. Two batches hold no token."""
TEXT = torch.tensor(
    [[1 + (row + 3 * i) % 6 if i < n else PAD for i in range(8)] for row, n in enumerate(LENGTHS)]
)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 5), nn.Linear(5, 7)
        self.double()

    def forward(self, tokens):
        """With no token, the loss and its gradients are NaN."""
        logits = self.head(self.embedding(tokens).tanh()).transpose(1, 2)
        losses, real = nn.functional.cross_entropy(logits, 6 - tokens, reduction="none"), tokens > 0
        return (losses * real).sum() / real.sum()


def one_process():
    model, means = seeded(LanguageModel), []
    optimizer = sgd(model.parameters())
    for tokens in TEXT.split(BATCH_SIZE * BATCHES):
        optimizer.zero_grad()
        (loss := model(tokens)).backward()
        optimizer.step()
        means.append({"loss": loss.item(), "token": tokens[tokens > 0].double().mean().item()})
    return model.state_dict(), means


class Script:
    def __init__(self, connect, fsdp=False, dtype=torch.float64, text=TEXT, mend=True, **options):
        self.module = module = seeded(LanguageModel).to(dtype)
        for part in (module.head, module) if fsdp else ():
            fully_shard(part)
        inner = sgd(module.parameters())
        self.manager = manager = connect(model=module, optim=inner)
        wrap = ftrt.replicate if fsdp else ftrt.DistributedDataParallel
        self.model = wrap(manager, module, **options)
        self.optimizer = ftrt.Optimizer(manager, inner)
        self.loader = ftrt.ElasticLoader(
            manager, text, BATCH_SIZE, BATCHES, shuffle=False, mend=mend
        )

    def accumulate(self, share, count=lambda real: real.sum(), set_to_none=True):
        self.optimizer.zero_grad(set_to_none)
        for tokens in share:
            loss = self.model(tokens)
            share.weigh(count(tokens > 0))
            share.record(loss=loss, token=tokens[tokens > 0].double().mean().item())
            loss.backward()

    def run(self, **options):
        means = []
        for share in self.loader:
            self.accumulate(share, **options)
            assert self.optimizer.step()
            means.append(share.means)
        return sharded.whole(self.module), means


@contextlib.contextmanager
def connecting(**options):
    with contextlib.ExitStack() as stack:
        yield lambda **state: stack.enter_context(ftrt.Manager(state=state, **options))


@pytest.fixture
def connect():
    with connecting() as function:
        yield function


def assert_plain(results):
    weights, means = one_process()
    sharded.assert_same([state for state, _ in results], weights)
    assert all(theirs == results[0][1] for _, theirs in results)
    torch.testing.assert_close(results[0][1], means, rtol=0, atol=1e-10)


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize(
    "options", [{}, {"count": lambda real: int(real.sum()), "set_to_none": False}]
)
def test_gradients_and_records_are_means_over_the_steps_tokens(replicas, options):
    assert_plain(together(replicas, lambda index, connect: Script(connect).run(**options)))


def train(index, fsdp):
    with connecting(replica_id=f"r{index}") as connect:
        return Script(connect, fsdp).run()


@pytest.mark.parametrize("fsdp", [False, True])
def test_with_two_ranks_in_each_replica(processes, new_lighthouse, fsdp):
    assert_plain(sharded.run_replicas(processes, new_lighthouse(2), 2, train, fsdp))


def train_beside_a_victim(index, fsdp):
    with connecting(replica_id=f"r{index}") as connect:
        script, means = Script(connect, fsdp, mend=False), []
        for share in script.loader:
            if index == 1 and script.manager.current_step() == 1:
                script.module.head.register_forward_hook(
                    lambda *_: os.kill(os.getpid(), signal.SIGKILL)
                )
            script.accumulate(share)
            script.optimizer.step()
            means.append(share.means)
        return sharded.whole(script.module), means


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_dropped_step_has_no_mean(processes, new_lighthouse, monkeypatch, fsdp):
    monkeypatch.setenv("FTRT_REPLICAS", "2")
    address = new_lighthouse()
    survivor, _ = [
        sharded.start_replica(processes, address, index, train_beside_a_victim, fsdp, ranks=1)[0]
        for index in range(2)
    ]
    weights, (first, *dropped, second, third) = survivor.result()
    assert dropped and all(math.isnan(step[name]) for step in dropped for name in first)
    assert_plain([(weights, [first, second, third])])


class Counting(ProcessGroupWrapper):
    calls = 0

    def _run(self, *args):
        self.calls += 1
        return super()._run(*args)


def count_collectives(index, fsdp, dtype):
    """In one step, across replicas and within one: with no loader, with one, and with means."""
    group, counts = Counting(pg=ftrt.ProcessGroupGloo()), []

    def without_loader(share):
        script.optimizer.zero_grad()
        script.model(TEXT).backward()

    def without_means(share):
        script.optimizer.zero_grad()
        for tokens in share:
            script.model(tokens).backward()

    def count(accumulate, share=None):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as within:
            group.calls = 0
            accumulate(share)
            assert script.optimizer.step()
        counts.append((group.calls, within.call_count))

    with connecting(pg=group, replica_id=f"r{index}") as connect:
        script = Script(connect, fsdp, dtype, text=torch.ones(20, 8, dtype=torch.int64))
        count(without_loader)  # a quorum's first step also compares the replicas' shapes
        count(without_loader)
        for share, accumulate in zip(
            script.loader, (without_means, script.accumulate), strict=True
        ):
            count(accumulate, share)
    return counts[1:]


@pytest.mark.parametrize(
    ("fsdp", "dtype", "expected"),
    [
        (False, torch.float32, [(1, 1)] * 3),
        (False, torch.bfloat16, [(2, 2)] * 3),  # it sends which parameters were used in float32
        (True, torch.float32, [(1, 0), (1, 1), (1, 1)]),  # a share's ranks add up their counts
    ],
)
def test_means_take_no_further_collective(processes, new_lighthouse, fsdp, dtype, expected):
    counts = sharded.run_replicas(processes, new_lighthouse(2), 2, count_collectives, fsdp, dtype)
    assert counts == [expected] * 4


@pytest.mark.parametrize(
    "options", [{"dtype": torch.bfloat16}, {"dtype": torch.float32, "should_quantize": True}]
)
def test_narrow_gradients_do_not_round_the_means(options):
    def body(index, connect):
        script = Script(connect, **options)
        share = next(iter(script.loader))
        script.accumulate(share, count=lambda real: 1001 * real.sum())
        assert script.optimizer.step()
        return share.means["token"]

    assert together(2, body) == pytest.approx([one_process()[1][0]["token"]] * 2, rel=1e-6)


def test_a_step_without_any_token_has_no_gradient_and_no_mean(connect):
    script = Script(connect, text=torch.zeros_like(TEXT))
    script.accumulate(share := next(iter(script.loader)))
    assert not any(parameter.grad.any() for parameter in script.module.parameters())
    assert script.optimizer.step() and math.isnan(share.means["loss"])


def test_without_weigh_records_are_means_over_samples(connect):
    script, means = Script(connect, text=TEXT[-3:]), []
    for share in script.loader:
        for tokens in share:
            share.record(length=(tokens > 0).sum(1).double().mean())
            script.model(tokens).backward()
        script.optimizer.step()
        means.append(share.means)
    assert means == [{"length": pytest.approx(4)}]


def test_replicas_that_record_other_names_get_an_error_and_no_wrong_number():
    def body(index, connect):
        script = Script(connect, text=TEXT[4:14])
        for tokens in (share := next(iter(script.loader))):
            share.record(**{"ab"[index]: 1})
            script.model(tokens).backward()
        assert script.optimizer.step()
        with pytest.raises(RuntimeError, match="same names"):
            _ = share.means

    together(2, body)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda share, loss: (loss.backward(), share.weigh(1)), RuntimeError, "before that batch"),
        (lambda share, loss: (loss.backward(), share.record(a=1)), RuntimeError, "before that"),
        (lambda share, loss: share.weigh(-1), ValueError, "at least 0"),
        (lambda share, loss: share.weigh(math.nan), ValueError, "at least 0"),
        (lambda share, loss: share.weigh(torch.ones(2)), ValueError, "single numbers"),
        (lambda share, loss: share.record(a="1"), TypeError, "not str"),
        (
            lambda share, loss: share.record(**dict.fromkeys("abcdefghijklmnopq", 1)),
            ValueError,
            "16",
        ),
        (lambda share, loss: share.means, RuntimeError, "only after"),
    ],
)
def test_misuse_is_named(connect, misuse, error, message):
    script = Script(connect)
    share = next(iter(script.loader))
    loss = script.model(next(share))
    with pytest.raises(error, match=message):
        misuse(share, loss)


def test_weigh_refuses_to_rescale_gradients_from_before_the_share(connect):
    script = Script(connect)
    share = next(iter(script.loader))
    script.model(TEXT).backward()
    next(share)
    with pytest.raises(RuntimeError, match="gradients from before"):
        share.weigh(3)


FP16_BATCHES = 8


class WithSpareHead(LanguageModel):
    """Called by the script, its gradients come before the model's own backward pass begins."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(5, 2).double()


def repeats(tokens, variant):
    """How many items each token stands for. Most shares meet their longest batch late."""
    if variant == "spare head":
        return 1
    return 1000 if (tokens > 0).sum() > 9 else 1


def fp16_loss(model, tokens, variant):
    loss = model(tokens)
    if variant == "spare head":
        loss = loss + model.spare(torch.ones(5, dtype=loss.dtype)).sum() / 10
    return loss, (tokens > 0).sum() * repeats(tokens, variant)


def train_in_fp16(index, variant):
    with connecting(replica_id=f"r{index}") as connect:
        reduce_dtype = torch.float32 if variant == "no sync, summed in fp32" else None
        policy = MixedPrecisionPolicy(torch.float16, reduce_dtype, output_dtype=torch.float32)
        module = seeded(WithSpareHead).float()
        for part in (module.spare if variant == "spare head" else module.head, module):
            fully_shard(part, mp_policy=policy)
        inner, scaler = sgd(module.parameters()), torch.amp.GradScaler("cpu", init_scale=1024)
        manager = connect(model=module, optim=inner, scaler=scaler)
        model, optimizer = ftrt.replicate(manager, module), ftrt.Optimizer(manager, inner)
        for share in ftrt.ElasticLoader(manager, TEXT, BATCH_SIZE, FP16_BATCHES, shuffle=False):
            optimizer.zero_grad(set_to_none=variant != "zeros")
            for number, tokens in enumerate(share, 1):
                if variant.startswith("no sync"):
                    model.set_requires_gradient_sync(number == len(share))
                loss, count = fp16_loss(model, tokens, variant)
                share.weigh(count)
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return sharded.whole(module), scaler.get_scale()


@pytest.mark.parametrize(
    ("variant", "replicas", "ranks"),
    [
        ("plain", 2, 2),
        ("zeros", 1, 2),
        ("no sync", 1, 2),
        ("no sync, summed in fp32", 2, 1),
        ("spare head", 2, 2),
    ],
)
def test_long_samples_do_not_overflow_fp16(processes, new_lighthouse, variant, replicas, ranks):
    results = sharded.run_replicas(
        processes, new_lighthouse(replicas), replicas, train_in_fp16, variant, ranks=ranks
    )
    model = seeded(WithSpareHead)
    optimizer = sgd(model.parameters())
    for step in TEXT.split(BATCH_SIZE * FP16_BATCHES):
        optimizer.zero_grad()
        pairs = [
            fp16_loss(model, batch, variant) for batch in step.split(BATCH_SIZE) if batch.any()
        ]
        (sum(loss * n for loss, n in pairs) / sum(n for _, n in pairs)).backward()
        optimizer.step()
    for weights, scale in results:
        assert scale == 1024
        torch.testing.assert_close(
            weights, model.state_dict(), rtol=0, atol=2e-3, check_dtype=False
        )


@pytest.mark.parametrize("constant", [1, 1000])
def test_large_counts_on_fp16_parameters_get_a_warning_whose_advice_works(
    connect, caplog, constant
):
    script = Script(connect, dtype=torch.float16)
    weights, _ = script.run(count=lambda real: real.sum() * 1000 / constant)
    assert ("can overflow the gradients" in caplog.text) == (constant == 1)
    torch.testing.assert_close(weights, one_process()[0], rtol=0, atol=5e-3, check_dtype=False)
