import contextlib
import os
import re
import subprocess
import sys
import textwrap
import threading

import psutil
import pytest

from tests.support.waiting import wait_until


class Command:
    """An `ftrt` command in a fresh interpreter, as a user starts it."""

    def __init__(self, words, env, cwd, host=None):
        """`host` is a network namespace."""
        there = ["ip", "netns", "exec", host] if host else []
        self.process = subprocess.Popen(
            [*there, sys.executable, "-m", "ftrt", *map(str, words)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | env,
            cwd=cwd,
        )
        self.stdout = self.stderr = ""
        self._readers = [
            threading.Thread(target=self._read, args=(name,), daemon=True)
            for name in ("stdout", "stderr")
        ]
        for reader in self._readers:
            reader.start()

    def _read(self, name):
        with getattr(self.process, name) as pipe:
            for line in pipe:
                setattr(self, name, getattr(self, name) + line.decode(errors="surrogateescape"))

    @property
    def output(self):
        return self.stdout + self.stderr

    def expect(self, pattern, times=1, timeout=60):
        """Wait until the output has matched so often, and return the matches."""

        def has_ended():
            return not any(reader.is_alive() for reader in self._readers)

        with contextlib.suppress(AssertionError):
            wait_until(
                lambda: has_ended() or len(re.findall(pattern, self.output)) >= times, timeout
            )
        matches = re.findall(pattern, self.output)
        assert len(matches) >= times, f"expected {pattern!r} {times} times in:\n{self.output}"
        return matches

    def ends_with(self, code, timeout=100):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
            for reader in self._readers:
                reader.join(timeout)
        assert self.process.returncode == code, self.output
        return self

    def lighthouse(self):
        return self.expect(r"lighthouse at ([^\s,]+)")[0]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@pytest.fixture
def ftrt(tmp_path):
    started = []

    def start(*words, env=None, host=None):
        # A folder of its own, so that `ftrt status` finds no job but this test's.
        started.append(
            Command(words, {"XDG_RUNTIME_DIR": str(tmp_path)} | (env or {}), tmp_path, host)
        )
        return started[-1]

    yield start
    for command in started:
        command.process.kill()
        command.process.wait()


@pytest.fixture
def script(tmp_path):
    def write(body, name="script.py"):
        prelude = """
            import os, signal, sys, time
            from pathlib import Path
            replica = int(os.environ["REPLICA_GROUP_ID"])
            attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            def wait_for(name):
                while not Path(name).exists():
                    time.sleep(0.01)
            """
        (tmp_path / name).write_text(textwrap.dedent(prelude) + textwrap.dedent(body))
        return tmp_path / name

    return write
