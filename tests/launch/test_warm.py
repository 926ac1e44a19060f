"""`ftrt run --warm`."""

import json
import os
import re
import signal
import site
import sysconfig

import psutil
import pytest

from tests.launch.scripts import COUNT_STEPS
from tests.support.waiting import wait_until

READY = "is ready for warm restarts"

# It stands for a script that trains: it has "committed", and dies when the test says so.
REPORT = """
    import json
    loaded = sorted({"slow", "threaded", "plugin_host", "mine"} & sys.modules.keys())
    import numpy.random, slow, threaded, plugin_host, mine
    from ftrt import _marks
    _marks.put("committed")
    facts = {
        "loaded": loaded, "argv": sys.argv, "file": __file__, "path": sys.path,
        "main": vars(sys.modules["__main__"]) is globals(), "thread": threaded.thread.is_alive(),
        "sigterm": str(signal.getsignal(15)), "sigchld": str(signal.getsignal(17)),
        "files": len(os.listdir("/proc/self/fd")), "random": numpy.random.rand(),
        "environment": dict(os.environ),
    }
    print("facts", json.dumps(facts))
    wait_for(f"end{attempt}")
    if attempt < 2:
        raise ValueError("on purpose")
"""


@pytest.fixture
def libraries(tmp_path):
    """Variables under which three more packages are installed."""
    base = tmp_path / "installed"
    folder = tmp_path / sysconfig.get_path("purelib", "posix_user", {"userbase": base})
    folder.mkdir(parents=True)
    (folder / "slow.py").write_text("import os; os.environ['SET_ON_IMPORT'] = '1'")
    (folder / "plugin_host.py").write_text("import mine")
    (folder / "threaded.py").write_text(
        "import threading\n"
        "thread = threading.Thread(target=threading.Event().wait, daemon=True)\n"
        "thread.start()"
    )
    (tmp_path / "mine.py").touch()
    path = [str(folder), *site.getsitepackages(), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONUSERBASE": str(base), "PYTHONPATH": os.pathsep.join(filter(None, path))}


@pytest.mark.parametrize("words", [["script.py"], ["-m", "script"]])
def test_a_warm_rank_sees_what_a_cold_one_does(ftrt, script, libraries, tmp_path, words):
    script(REPORT)
    launcher = ftrt("run", "--replicas", 1, "--warm", *words, "an argument", env=libraries)
    launcher.expect(READY)
    everyone = launcher.descendants()
    for attempt in range(3):
        (tmp_path / f"end{attempt}").touch()
    launcher.ends_with(0)
    assert len(re.findall(r"restarted replica 0 \(pid \d+, warm\)", launcher.stderr)) == 2
    assert launcher.stderr.count("[replica 0] ValueError: on purpose") == 2
    assert "leaves out threaded, whose import starts a thread" in launcher.stderr
    assert "leaves out plugin_host, whose import loads your module mine" in launcher.stderr
    lives = [json.loads(text) for text in re.findall("facts (.*)", launcher.stdout)]
    assert [life.pop("loaded") for life in lives] == [[], ["slow"], ["slow"]]
    assert len({life.pop("random") for life in lives}) == 3
    for name in ("TORCHELASTIC_RESTART_COUNT", "FTRT_MARKS", "FTRT_JOB", "MASTER_PORT"):
        assert len({life["environment"].pop(name) for life in lives}) > 1
    assert lives[0] == lives[1] == lives[2]
    assert not psutil.wait_procs(everyone, 10)[1]


def test_a_lost_spare_is_replaced_and_none_outlives_the_launcher(ftrt, script, libraries, tmp_path):
    launcher = ftrt("run", "--replicas", 1, "--warm", script(REPORT), env=libraries)
    launcher.expect(READY)
    (tmp_path / "end0").touch()
    (pid,) = launcher.expect(r"pid (\d+), warm")
    rank = psutil.Process(int(pid))
    rank.parent().parent().kill()
    launcher.expect("spare was killed by SIGKILL")
    launcher.expect(READY, 2)
    assert rank.is_running()
    everyone = [rank, *launcher.descendants()]
    launcher.process.kill()
    wait_until(lambda: not any(map(is_alive, everyone)), 10)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_replica_that_is_killed_again_and_again_heals_warm_each_time(ftrt, script, tmp_path):
    report = "if manager.should_commit():\n"
    body = COUNT_STEPS.replace(report, report + " " * 16 + "Path(f'{os.getpid()}').touch()\n")
    launcher = ftrt("run", "--warm", script(body))
    launcher.expect(f"replica 1 {READY}")
    for life in range(1, 5):
        pid = launcher.expect(r"started replica 1 \(pid (\d+)", life)[-1]
        wait_until((tmp_path / pid).exists)
        if life < 4:
            os.kill(int(pid), signal.SIGKILL)
    (tmp_path / "stop").touch()
    launcher.ends_with(0)
    assert launcher.stderr.count(", warm)") == 3 and "leaves out" not in launcher.stderr
    results = {(tmp_path / f"result{replica}").read_text() for replica in range(2)}
    ((steps, total),) = map(str.split, results)
    assert steps == total
