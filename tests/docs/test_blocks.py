"""Runs the manual's code blocks. A page's scene supplies what its fragments take for granted."""

import json
import re
import shlex
import signal
import tomllib

import pytest
import yaml

from tests.docs.pages import PATHS, ROOT, Page
from tests.launch.slurm import slurm_cluster
from tests.support.waiting import wait_until

SCENES = {}


def scene(name):
    return lambda function: SCENES.setdefault(name, function)


LAST = ("streams.md", "lightning.md", "trainers.md")
"""Their libraries make every later fork slower."""
WITH_CODE = [name for name in PATHS if Page(name).unused]


@pytest.mark.parametrize("name", sorted(WITH_CODE, key=LAST.__contains__))
def test_every_block_of(name, shell):
    assert name in SCENES, "a page with code needs a scene in this file"
    page = Page(name)
    try:
        SCENES[name](page, shell)
    except pytest.skip.Exception:
        assert page.unused == [], "a scene takes its blocks before it skips"
        raise
    assert page.unused == [], "add these blocks to the page's scene"


GIVEN = """
    import itertools, logging, os, signal, time, types
    import torch, ftrt
    from torch.nn.functional import mse_loss as loss_fn
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    inputs = torch.randn(768, 4)
    dataset = held_out = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    batches = itertools.cycle(torch.utils.data.DataLoader(dataset, 64))
    net = torch.nn.Linear(4, 1)
    adam = torch.optim.AdamW(net.parameters(), lr=0.1)
    state = {"model": net, "optim": adam}
    def error():
        return loss_fn(net(inputs), dataset.tensors[1]).item()
    assert error() > 3
"""
MANAGER = "manager = ftrt.Manager(state=state)"
MODEL = "model = ftrt.DistributedDataParallel(manager, net)"
OPTIMIZER = "optimizer = ftrt.Optimizer(manager, adam)"
WRAPPED = f"{MANAGER}\n{MODEL}\n{OPTIMIZER}"
LOADER = "loader = ftrt.ElasticLoader(manager, dataset, 16, 4)"  # twelve steps
LOOP = """
    for share in loader:
        optimizer.zero_grad()
        for x, y in share:
            loss_fn(model(x), y).backward()
        optimizer.step()
"""
# It trains until the file "stop" appears.
ENDLESS = """
    for share in ftrt.ElasticLoader(manager, dataset, 16, 4, epochs=10**6):
        optimizer.zero_grad()
        for x, y in share:
            share.record(stop=os.path.exists("stop"))
            loss_fn(model(x), y).backward()
        if optimizer.step():
            print("step", manager.current_step(), "of", manager.num_participants())
            if share.means["stop"]:
                break
        time.sleep(0.05)
"""
RESULT = "print('result', manager.current_step(), error())"
# A language model's interface, on tokens.
TEXT_MODEL = """
    class Net(torch.nn.Embedding):
        def forward(self, labels):
            kept = labels[:, 1:][labels[:, 1:] != -100]
            return types.SimpleNamespace(loss=super().forward(kept).square().mean())
    net = Net(30, 2)
    adam = torch.optim.AdamW(net.parameters(), lr=0.1)
    state = {"model": net, "optim": adam}
    def pad(rows):
        rows = [torch.tensor(row["tokens"]) for row in rows]
        return {"labels": torch.nn.utils.rnn.pad_sequence(rows, True, -100)}
    rows = [{"tokens": list(range(2 + index % 9))} for index in range(48)]
"""


def train(shell, *parts):
    shell.write(GIVEN, *parts)
    return shell.run("ftrt run --replicas 2 --max-restarts 0 train.py")


def assert_trained(output, steps, replicas=2):
    """All ended at that step with the same weights, which are better than the first."""
    results = re.findall(r"result (\d+) (\S+)", output)
    assert len(results) == replicas and len(set(results)) == 1, output
    assert int(results[0][0]) == steps and float(results[0][1]) < 3, output


def assert_shown(sample, output):
    """Each line of the sample starts a line of the output, but for its numbers."""
    for line in sample.splitlines():
        pattern = re.sub(r"(\\-)?\d+(\\\.\d+)?", r"-?[\\d.]+", re.escape(line))
        assert re.search(f"^{pattern}", output, re.MULTILINE), f"{line!r} is not in:\n{output}"


def commands(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


@scene("README.md")
def readme(page, shell):
    # This is `make test`, and tests/launch runs the demo. `make wheel` installs for real.
    shell.define("make", f'exec env PATH="${{PATH#*:}}" make -C "{ROOT}" --dry-run "$@"')
    recipes = shell.run(page.block("make demo"))
    assert "ftrt demo" in recipes and "pytest" in recipes
    ((*install, folder),) = commands(page.block("pip install"))
    assert install == ["pip", "install"]
    assert tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
    assert page.block("-from") == Page("trainers.md").block("-from")  # which that scene runs
    shell.write(page.block("import ftrt"))
    assert shell.run(page.block("ftrt run")).count("128 steps, weights add up to 16.00") == 3


@scene("CONTRIBUTING.md")
def contributing(page, shell):
    assert "4 schedules, 0 failed" in shell.run(page.block("tests.simulator", {"100000": 4}))


@scene("tutorial.md")
def tutorial(page, shell):
    def weights(output):
        (total,) = set(re.findall(r"the weights add up to (\S+)", output))
        return total

    def start_slowly(words):
        slow.touch()
        return shell.start(page.block(words))

    slow = shell.folder / "slow"
    pause = "0.3 * (manager.current_step() >= 20 and os.path.exists('slow'))"
    shell.write("import os", page.block("import ftrt", {"0.15": pause, "epochs=20": "epochs=4"}))
    first = shell.run(page.block("train.py first"))
    assert_shown(page.block("the weights add up to"), first)

    job = start_slowly("train.py second")
    job.expect("step 20 ")
    shell.run(page.block("kill -9", {"PID": job.expect(r"started replica 1 \(pid (\d+)")[1]}))
    job.expect(r"(?s)restarted replica 1.*healing")
    assert "Faults have cost" in shell.run(page.block("ftrt status"))
    slow.unlink()
    assert weights(job.ends_with(0)) == weights(first)
    assert_shown(page.block("was killed by"), job.output)

    job = start_slowly("train.py third")
    job.expect("step 20 ")
    shell.run(page.block("kill LAUNCHER_PID", {"LAUNCHER_PID": job.process.pid}))
    assert_shown(page.block("the last checkpoint"), job.ends_with(143))
    step = re.search(r"checkpoint is of step (\d+)", job.output)[1]
    slow.unlink()
    resumed = shell.run(page.block("train.py third"))
    assert re.search(rf"resumed from .* at step {step}\n", resumed)
    assert "step 20 " not in resumed and weights(resumed) == weights(first)
    assert "step-00000040" in shell.run(page.block("ftrt export"))


@scene("porting.md")
def porting(page, shell):
    schedule = "schedule = torch.optim.lr_scheduler.ExponentialLR(adam, 0.9)"
    assert_trained(train(shell, schedule, page.block("with ftrt.Manager"), RESULT), 6)

    loader = "loader = ftrt.ElasticLoader(manager, rows, 4, 12, collate_fn=pad)"
    mean = "print('expected', net(**pad(rows)).loss.item())"
    output = train(shell, TEXT_MODEL, mean, WRAPPED, loader, page.block("share.weigh"))
    (logged,) = re.findall(r"\] ([\d.]+)$", output, re.MULTILINE)
    assert float(logged) == pytest.approx(float(re.search(r"expected (\S+)", output)[1]))

    steps = "total_steps = 5"
    assert_trained(train(shell, WRAPPED, steps, page.block("optimizer.zero_grad"), RESULT), 5)
    assert_trained(train(shell, MANAGER, steps, page.block("start_quorum"), RESULT), 5)


@scene("evaluating.md")
def evaluating(page, shell):
    check = "torch.testing.assert_close(torch.load('final.pt'), net.state_dict())"
    loader = "loader = ftrt.ElasticLoader(manager, dataset, 16, 5)"  # ten steps
    output = train(shell, WRAPPED, loader, page.block("ftrt.evaluate"), check, RESULT)
    assert_trained(output, 10)
    scores = re.findall(r"\] ([\d.e-]+)$", output, re.MULTILINE)
    wanted = float(re.search(r"result \d+ (\S+)", output)[1])
    assert list(map(float, scores)) == pytest.approx([wanted] * 2)


@scene("trainers.md")
def trainers(page, shell):
    shell.preload("tests.integrations.transformers.scripts")
    given = """
        import datasets, ftrt, transformers, trl
        from tests.integrations.transformers.scripts import *
        options = DEFAULTS | {"max_steps": 2, "gradient_accumulation_steps": 3, "bf16": False}
    """
    ending = """
        trainer.train()
        print("result", trainer.manager.current_step(), trainer.state.log_history[0]["loss"])
    """
    (removed, added) = page.block("-from").splitlines()
    assert removed == "-from transformers import Trainer"
    made = """
        samples = [{"input_ids": row} for row in rows(12, 0)]
        trainer = Trainer(tiny_llama(), TrainingArguments(**options), pad, samples)
    """
    shell.write(given, "del Trainer", added[1:], made, ending)
    results = re.findall(r"result 2 \S+", shell.run(page.block("ftrt run")))
    assert len(results) == 3 and len(set(results)) == 1

    made = """
        texts = datasets.Dataset.from_dict({"text": ["w2 w3 w4"] * 12})
        arguments = {"train_dataset": texts, "processing_class": tiny_tokenizer()}
        trainer = Trainer(tiny_llama(), trl.SFTConfig(**options), **arguments)
        class Drain(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                if trainer.state.global_step == 1:
                    trainer.manager.drain()
        trainer.add_callback(Drain)
    """
    shell.write(given, page.block("TrainerMixin"), made, page.block("SaveOnDrain"), ending)
    output = shell.run("ftrt run --replicas 1 train.py")
    assert "drained at step 1" in output and "result 2" in output
    assert (shell.folder / "drained/step-00000001").exists()


@scene("lightning.md")
def lightning(page, shell):
    shell.preload("ftrt.integrations.lightning")
    module = """
        import lightning as L
        class Module(L.LightningModule):
            def training_step(self, batch):
                return loss_fn(self.net(batch[0]), batch[1])
            validation_step = training_step
            def configure_optimizers(self):
                return adam
        model = Module()
        model.net = net
        training_loader = torch.utils.data.DataLoader(dataset, 128)
        validation_loader = torch.utils.data.DataLoader(held_out, 768)
    """
    hook = page.block("on_fit_start", {"500": 5}), "Module.on_fit_start = on_fit_start"
    ending = "manager = trainer.strategy.manager", RESULT
    shell.write(GIVEN, module, *hook, page.block("Strategy()"), *ending)
    assert_trained(shell.run(page.block("ftrt run")), 5, replicas=3)
    assert (shell.folder / "checkpoints/job/step-00000005").exists()


@scene("streams.md")
def streams(page, shell):
    shell.preload("datasets")
    (shell.folder / "data").mkdir()
    given = """
        import datasets
        datasets.config.HF_DATASETS_CACHE = "cache"
        def tokenize(row):
            return {"tokens": [int(word) for word in row["text"].split()]}
    """
    files = """
        import pyarrow, pyarrow.parquet
        for index in range(12):
            table = pyarrow.table({"text": ["1 2 3", "4 5"] * 32})
            pyarrow.parquet.write_table(table, f"data/{index}.parquet")
    """
    shell.write(files)
    shell.run("python train.py")
    ending = """
        print("steps", manager.current_step())
        def packed():
            documents = make_stream(0, 12).rename_column("tokens", "input_ids")
            return Packed(documents, 4)
        first, second = packed(), packed()
        assert next(iter(first)).tolist() == [1, 2, 3, 4]
        second.load_state_dict(first.state_dict())
        assert next(iter(second)).tolist() == [5, 1, 2, 3]
    """
    blocks = page.block("StreamLoader"), page.block("class Packed")
    assert train(shell, TEXT_MODEL, given, WRAPPED, *blocks, ending).count("steps 2\n") == 2


@scene("sharding.md")
def sharding(page, shell):
    given = """
        import torch.distributed as dist
        from torch.distributed.fsdp import FSDPModule, fully_shard
        model = torch.nn.Sequential(net)
        model.blocks = [net]
    """
    shards = "print('shard', os.environ['RANK'], net.weight.to_local().tolist())"

    def assert_alike(output, ranks):
        found = re.findall(r"shard .*", output)
        assert len(found) == 2 * ranks and len(set(found)) == ranks, output

    whole = page.block("ftrt.replicate"), "assert manager.current_step() == 12", shards
    shell.write(GIVEN, given, *whole)
    assert_alike(shell.run(page.block("ftrt run")), ranks=2)

    sharded = """
        dist.init_process_group("gloo")
        fully_shard(model)
        adam = torch.optim.AdamW(model.parameters())
        state = {"model": model, "optim": adam}
    """
    step = """
        optimizer.zero_grad()
        (model(inputs) * (1 - 3 * int(os.environ["REPLICA_GROUP_ID"]))).sum().backward()
        assert optimizer.step()
    """
    hook = page.block("set_all_reduce_hook")
    assert_alike(train(shell, given, sharded, MANAGER, OPTIMIZER, hook, step, shards), ranks=1)


@scene("slow-links.md")
def slow_links(page, shell):
    shell.env["NUMBA_DISABLE_JIT"] = "1"  # compiling the kernels would take seconds
    single = "net.float(); inputs = inputs.float(); dataset.tensors = inputs, inputs.sum(1, True)"
    fp8 = page.block("should_quantize")
    assert_trained(train(shell, single, MANAGER, fp8, OPTIMIZER, LOADER, LOOP, RESULT), 12)
    assert_trained(train(shell, "syncs = 3", page.block("ftrt.DiLoCo"), RESULT), 3)


@scene("checkpoints.md")
def checkpoints(page, shell):
    parts = WRAPPED, page.block("ftrt.Checkpointer"), LOADER, LOOP, page.block("save()"), RESULT
    assert_trained(train(shell, *parts), 12)
    assert (shell.folder / "checkpoints/run1/step-00000012").exists()


@scene("export.md")
def export(page, shell):
    saver = "ftrt.Checkpointer(manager, 'checkpoints/run1', every=12)"
    trained = train(shell, WRAPPED, saver, LOADER, LOOP, RESULT)
    shell.run(page.block("ftrt export"))
    shell.write(GIVEN, "import safetensors.torch", page.block("load_file"), "print(error())")
    assert f"result 12 {shell.run('python train.py')}" in trained


@scene("spot.md")
def spot(page, shell):
    drain = """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            optimizer.register_step_post_hook(lambda *_: os.kill(os.getpid(), signal.SIGUSR1))
    """
    saver = "ftrt.Checkpointer(manager, 'saved', every=1000)"
    shell.write(GIVEN, WRAPPED, saver, page.block("SIGUSR1"), drain, LOADER, LOOP, RESULT)
    output = shell.run(page.block("ftrt run"))
    assert output.count("drained at step 1") == 3 and "result 12" in output, output


@scene("machines.md")
def machines(page, shell):
    def start_each(block):
        return [shell.start(export + line) for line in block.splitlines()]

    export = page.block("export")
    shell.write(GIVEN, WRAPPED, LOADER, LOOP, RESULT)
    server = shell.start(export + page.block("ftrt lighthouse", {"[::]:29510": "127.0.0.1:0"}))
    address = server.expect(r"FTRT_LIGHTHOUSE=(\S+)")[1]
    launchers = start_each(page.block("--first-replica", {"head:29510": address}))
    assert_trained("".join(launcher.ends_with(0) for launcher in launchers), 12, replicas=4)

    shell.write(
        GIVEN, "torch.distributed.init_process_group('gloo')", WRAPPED, LOADER, LOOP, RESULT
    )
    nodes = start_each(page.block("--nodes", {"gpu1:29500": f"127.0.0.1:{shell.free_port()}"}))
    assert_trained("".join(node.ends_with(0) for node in nodes), 12, replicas=4)


@scene("slurm.md")
def slurm(page, shell):
    submit, dry_run, cancel = map(page.block, ("--replicas 2", "--dry-run", "--cancel"))
    shell.write("import signal", "print('running', flush=True)", "signal.pause()")
    with slurm_cluster.running() as cluster:
        shell.env |= cluster.env
        shell.callback(cluster.empty)
        with shell:
            assert shell.run(dry_run).count("--nodes=2") == 8  # for sbatch and srun, four times
            launcher = shell.start(submit)

            def logs():
                return [log.read_text() for log in shell.folder.glob("run1/ftrt-slurm/*/*.log")]

            wait_until(lambda: "".join(logs()).count("running") == 2)
            launcher.process.send_signal(signal.SIGINT)
            launcher.ends_with(130)
            assert "cancelled 2 Slurm jobs" in shell.run(cancel)


@scene("kubernetes.md")
def kubernetes(page, shell):
    """There is no cluster, so `kubectl` only shows its arguments, which must fit the manifests."""
    shell.define("kubectl", 'echo "$@"')
    create, apply, forward = commands(shell.run(page.block("kubectl")))
    files = (ROOT / apply[-1]).glob("*.yaml")
    manifests = [manifest for file in files for manifest in yaml.safe_load_all(file.read_text())]
    key, secret = create[-1].removeprefix("--from-literal=").split("=")
    assert len(secret) == 64 and json.dumps({"name": create[-2], "key": key}) in json.dumps(
        manifests
    )
    assert forward[1] in [f"{m['kind'].lower()}/{m['metadata']['name']}" for m in manifests]


@scene("monitoring.md")
def monitoring(page, shell):
    from tests.test_telemetry import Collector

    collector = Collector()
    shell.callback(collector.server_close)
    shell.callback(collector.shutdown)
    shell.env |= {"NO_PROXY": "*", "no_proxy": "*"}
    shell.preload("ftrt._otel", "opentelemetry.exporter.otlp.proto.http._log_exporter")
    export = page.block("export", {"collector:4318": f"127.0.0.1:{collector.server_port}"})
    shell.write(GIVEN, page.block("addHandler"), WRAPPED, ENDLESS)
    job = shell.start(export + page.block("--chaos-mtbf-secs", {"600": 10**7}))
    job.expect("step 2 of 3")
    assert shell.run(page.block("ftrt status")).count("replica_2") >= 2
    shell.run(page.block("ftrt drain"))
    job.expect("replica 2 drained at an operator's request")
    (shell.folder / "stop").touch()
    job.ends_with(0)
    assert collector.events("ftrt.commit") and (shell.folder / "commits.log").read_text()


@scene("gpus.md")
def gpus(page, shell):
    """Without a GPU the checks end once their arguments pass. tests/accelerator rehearses them."""
    for line in page.block("benchmarks.gpu").splitlines():
        if "--simulated" in line:
            assert "No check failed" in shell.run(f"{line.partition('#')[0]} --out . nccl")
        else:
            assert "sees no GPU" in shell.start(line).ends_with(1)


@scene("migrating.md")
def migrating(page, shell):
    assert shell.run(page.block("--as-torchft")).count("step 20 weights") == 2


@scene("api.md")
def api(page, shell):
    given = """
        import fractions
        class Ratio:
            value = fractions.Fraction(1, 2 + int(os.environ["REPLICA_GROUP_ID"]))
            def state_dict(self):
                return {"value": self.value}
            def load_state_dict(self, state):
                self.value = state["value"]
        state["ratio"] = Ratio()
    """
    ending = "checkpointer.save()", "print('ratio', state['ratio'].value)"
    output = train(
        shell, given, page.block("allow_pickle"), MODEL, OPTIMIZER, LOADER, LOOP, *ending
    )
    assert output.count("ratio 1/2") == 2


@scene("low-level.md")
def low_level(page, shell):
    shell.env["NUMBA_DISABLE_JIT"] = "1"
    shell.write(
        page.block("pg.configure"),
        page.block("ParameterServer"),
        "assert weights.tolist() == [0, 1, 2]",
        page.block("LighthouseClient"),
    )
    assert "[('worker_0', {'shard': 7})]" in shell.run("python train.py")
    given = """
        manager.start_quorum()
        group = ftrt.comm.ManagedProcessGroup(manager)
        value = 1.0 + 2 * int(os.environ["REPLICA_GROUP_ID"])
        weight, bias = (torch.full(s, value, dtype=torch.float32) for s in ((4, 3), (2,)))
    """
    ending = "assert manager.should_commit()", "print(weight.unique(), output.unique())"
    output = train(shell, MANAGER, given, page.block("allreduce_quantized"), *ending)
    assert len(re.findall(r"\[2\.\].*\[4\.\]", output)) == 2, output
