"""A shell in an empty folder, in which the manual's commands run as they are typed."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from tests.docs import forker
from tests.docs.pages import ROOT
from tests.support.waiting import wait_until

VARIABLES = {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
PRELOADED = (
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
    *("ftrt.launch.run", "ftrt.coord.monitor.dashboard.app", "ftrt.train.checkpointer"),
    *("ftrt.train.data.loader", "ftrt.train.gradients.ddp", "ftrt.train.optimizer"),
)


@pytest.fixture(scope="session")
def forker_socket():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        server = subprocess.Popen(
            [sys.executable, "-m", forker.__name__, "serve", str(theirs.fileno())],
            cwd=ROOT,
            env=os.environ | VARIABLES,
            pass_fds=[ours.fileno(), theirs.fileno()],
        )
        theirs.close()
        yield ours
        server.kill()
        server.wait()


class Command:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def expect(self, pattern):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.output))
        found = re.search(pattern, self.output)
        assert found, f"expected {pattern!r} in:\n{self.output}"
        return found

    def ends_with(self, code):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(90)
        assert self.process.returncode == code, self.output
        return self.output


class Shell(contextlib.ExitStack):
    def __init__(self, folder, forker_socket, free_port):
        super().__init__()
        self.free_port = free_port
        self.folder, self._forker, self._numbers = folder, forker_socket, itertools.count()
        (folder / "bin").mkdir()
        (folder / "examples").symlink_to(ROOT / "examples")
        self.env = VARIABLES | {
            forker.SOCKET: str(forker_socket.fileno()),
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "XDG_RUNTIME_DIR": str(folder),  # so that `ftrt status` finds no job but this test's
        }
        python = f'exec "{sys.executable}" -S "{forker.__file__}"'
        self.define("python", f'{python} "$@"')
        self.define("ftrt", f'{python} -m ftrt "$@"')
        self.preload(*PRELOADED)

    def preload(self, *modules):
        for module in modules:
            self._forker.send(module.encode())
            assert self._forker.recv(1000) == module.encode(), f"cannot import {module}"

    def define(self, command, line):
        (path := self.folder / "bin" / command).write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)

    def write(self, *parts):
        (self.folder / "train.py").write_text("\n".join(map(textwrap.dedent, parts)))

    def start(self, text):
        """A single command replaces bash, so a signal to the process reaches that command."""
        log = self.folder / f"command-{next(self._numbers)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                ["bash", "-euc", text],
                cwd=self.folder,
                env=os.environ | self.env,
                stdout=output,
                stderr=output,
                pass_fds=[self._forker.fileno()],
                start_new_session=True,
            )
        self.callback(self._end, process)
        return Command(process, log)

    def run(self, text):
        return self.start(text).ends_with(0)

    @staticmethod
    def _end(process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture
def shell(tmp_path, forker_socket, free_port):
    with Shell(tmp_path, forker_socket, free_port) as opened:
        yield opened
