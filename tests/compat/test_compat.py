"""torchft's names on ftrt. Each test that installs them has a process of its own."""

import importlib
import importlib.util
import json
import logging
import multiprocessing
import re
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.futures import Future

import ftrt
from ftrt.compat import helpers, install
from ftrt.compat.names import MODULES
from tests.support.jobs import Job, seconds

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_torchft_api.py"


def resolve_everything():
    install()
    install()
    for name, attributes in MODULES.items():
        assert importlib.util.find_spec(name).name == name
        module = importlib.import_module(name)
        assert module.__name__ == name
        for attribute in attributes:
            assert getattr(module, attribute).__module__.startswith("ftrt.")
    from torchft.optim import OptimizerWrapper

    with pytest.raises(ImportError):
        importlib.import_module("torchft.torchx")
    return OptimizerWrapper is ftrt.Optimizer


def test_every_name_resolves(processes):
    assert processes.start(resolve_everything).result()


def test_installing_too_late_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchft", types.ModuleType("torchft"))
    with pytest.raises(ImportError, match="already imported"):
        install()


class Container:
    """Several optimizers behind one, which must get the calls itself."""

    def __init__(self, optimizers):
        self.optimizers, self.calls = optimizers, []

    def step(self):
        self.calls.append("step")
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self, set_to_none=True):
        self.calls.append("zero_grad")
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)


def like_torchtitan(index, address, stop_file):
    install()
    assert importlib.util.find_spec("torchft")
    import torchft

    events = []
    handler = logging.Handler()
    handler.emit = events.append
    logging.getLogger("torchft_commits").addHandler(handler)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        min_replica_size=2,
        load_state_dict=None,
        state_dict=None,
        lighthouse_addr=address,
        replica_id=f"titan_{index}",
    )
    group = torchft.process_group.ManagedProcessGroup(manager)
    group.register("dp_replicate")
    weight = torch.nn.Parameter(torch.tensor([10.0 + index]))
    manager.set_state_dict_fns(lambda state: weight.data.copy_(state), lambda: weight.data)
    container = Container([torch.optim.SGD([weight], lr=1.0)])
    optimizer = torchft.Optimizer(manager, container)
    logged = []
    for _ in range(2):
        optimizer.zero_grad()
        (weight * (1 + 2 * index)).sum().backward()
        dist.all_reduce(weight.grad, group=group, op=dist.ReduceOp.AVG)
        optimizer.step()
        for value, op in [(index + 0.5, "SUM"), (index + 0.5, "MAX"), (index + 3, "SUM")]:
            logged.append(functional.all_reduce(torch.tensor(value), op, group).item())
    return weight.item(), logged, container.calls, len(events)


def test_the_calls_that_torchtitan_makes(processes, tmp_path):
    job = Job(processes, tmp_path, min_replicas=2)
    children = [job.start(index, like_torchtitan) for index in range(2)]
    for child in children:
        assert child.result() == (6.0, [2.0, 1.5, 7] * 2, ["zero_grad", "step"] * 2, 2)
    for child in children:  # neither called shutdown
        child.process.join(30)
        assert child.process.exitcode == 0


def like_ray_train():
    install()
    from torchft import Manager
    from torchft.coordination import LighthouseServer
    from torchft.process_group import FakeProcessGroupWrapper, ProcessGroupGloo

    lighthouse = LighthouseServer(bind="[::]:0", min_replicas=1, join_timeout_ms=10_000)
    group = FakeProcessGroupWrapper(ProcessGroupGloo())
    manager = Manager(group, None, None, 1, lighthouse_addr=lighthouse.address())
    verdicts = []
    for step in range(3):
        manager.start_quorum()
        manager.wait_quorum()
        if step == 1:
            group.report_future_error(RuntimeError("injected"))
        manager.allreduce(torch.ones(1))
        verdicts.append(manager.should_commit())
    manager.shutdown()
    lighthouse.shutdown()
    return verdicts


def test_an_embedded_lighthouse_and_an_injected_error(processes):
    child = processes.start(like_ray_train, env={"FTRT_HOST": "127.0.0.1"})
    assert child.result() == [True, False, True]


def test_an_unchanged_script_equals_one_process():
    command = [sys.executable, "-m", "ftrt", "run", "--replicas", "2", "--as-torchft", EXAMPLE]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    torch.manual_seed(0)
    inputs = torch.randn(640, 8, dtype=torch.float64)
    module = torch.nn.Linear(8, 1, dtype=torch.float64)
    sgd = torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.5)
    for x in inputs.split(32):
        sgd.zero_grad()
        (module(x) - x.sum(1, keepdim=True)).square().mean().backward()
        sgd.step()
    printed = [json.loads(found) for found in re.findall(r"step 20 weights (.*)", output)]
    assert printed == [pytest.approx(module.weight.flatten().tolist(), abs=1e-12)] * 2


def test_a_scripts_own_subprocesses_get_the_names_too(tmp_path):
    (tmp_path / "sibling.py").write_text(
        "CODE = 'import torchft.coordination as c; print(c.Quorum)'"
    )
    script = tmp_path / "script.py"
    script.write_text(
        "import subprocess, sys, sibling\n"
        "print(sys.argv[1:], flush=True)\n"
        "subprocess.run([sys.executable, '-c', sibling.CODE], check=True)"
    )
    for words, folder in (([script], None), (["-m", "script"], tmp_path)):
        command = [sys.executable, "-m", "ftrt.compat", *words, "-x", "a b"]
        output = subprocess.check_output(command, text=True, cwd=folder)
        assert "['-x', 'a b']" in output and "ftrt.coord" in output


def test_future_helpers():
    good, bad = Future(), Future()
    guarded = [helpers.future_timeout(future, seconds(60)) for future in (good, bad)]
    good.set_result(3)
    bad.set_exception(OSError("lost"))
    assert helpers.future_wait(guarded[0], seconds(60)) == 3
    with pytest.raises(OSError, match="lost"):
        guarded[1].wait()
    with pytest.raises(TimeoutError):
        helpers.future_timeout(Future(), seconds(0.01)).wait()
    with pytest.raises(TimeoutError):
        helpers.future_wait(Future(), seconds(0.01))
    fired = threading.Event()
    with helpers.context_timeout(fired.set, seconds(0.01)):
        assert fired.wait(30)


def test_monitored_pipe():
    ours, theirs = map(helpers.MonitoredPipe, multiprocessing.Pipe())
    theirs.send(1)
    theirs.send(KeyError("there"))
    assert ours.recv(30) == 1
    with pytest.raises(KeyError, match="there"):
        ours.recv(seconds(30))
    with pytest.raises(TimeoutError):
        ours.recv(0.01)
    ours.close()
    assert ours.closed()
