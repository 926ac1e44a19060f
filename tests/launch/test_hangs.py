"""Replicas that are stuck, under `ftrt run`."""

import re

from tests.support.waiting import wait_until

# Replica 1 runs into a new mishap in each attempt, once it has trained beside the other.
TRAIN = """
    import ctypes, logging, torch, ftrt
    logging.getLogger("ftrt_errors").addHandler(logging.FileHandler("errors"))
    def stuck_on_a_mount(): time.sleep(1e6)
    def stuck_with_the_gil(): ctypes.PyDLL(None).sleep(10**6)
    model = torch.nn.ParameterDict({"total": torch.zeros(())}).requires_grad_(False)
    with ftrt.Manager(state={"model": model}) as manager:
        together = 0
        while True:
            manager.start_quorum()
            together += manager.num_participants() == 2
            if replica == 1 and together == 3 and attempt < 2:
                (stuck_on_a_mount, stuck_with_the_gil)[attempt]()
            shared = torch.tensor([1.0, float(Path("stop").exists())])
            manager.allreduce(shared).wait()
            if manager.should_commit() and shared[1] > 0:
                break
            if replica == 1 and together == 3:
                Path("between steps").touch()
                time.sleep(1e6)
            time.sleep(0.01)
    wait_for("saved")
"""


def test_stuck_replicas_dump_their_stacks_and_are_replaced(ftrt, script, tmp_path):
    flags = ["--warm", "--hang-after-secs", 1, "--grace-secs", 0.5, "--join-timeout-ms", 500]
    launcher = ftrt("run", *flags, script(TRAIN), env={"FTRT_TIMEOUT_SEC": "1"})
    launcher.expect("replica 1 hung; restarting it")
    assert re.search(r"\[replica 1\] +File .* in stuck_on_a_mount", launcher.stderr)
    assert "replica_1 is gone (it hung: rank 0 was" in ftrt("status").ends_with(0).stdout
    assert "it hung" in (tmp_path / "errors").read_text()

    launcher.expect("replica 1 hung; restarting it", 2)
    assert re.search(r"\[replica 1\] +File .* in stuck_with_the_gil", launcher.stderr)

    wait_until((tmp_path / "between steps").exists, 60)
    (tmp_path / "stop").touch()
    launcher.expect("the job finished at step")
    # The job is known to be over only when one that was there at the end has exited.
    (tmp_path / "saved").touch()
    launcher.ends_with(0).expect("replica 1 missed the last step")
    assert launcher.stderr.count("it hung: rank 0 was") == 2  # by itself, and by the lighthouse


def test_a_step_that_is_slow_everywhere_and_a_slow_save_are_no_hangs(ftrt, script):
    path = script("""
        import torch, ftrt
        with ftrt.Manager(state={"model": torch.nn.Linear(1, 1)}) as manager:
            for pause_s in (0, 1.5):
                manager.start_quorum()
                time.sleep(pause_s)
                manager.allreduce(torch.ones(1)).wait()
                assert manager.should_commit()
        time.sleep(2.5 * replica)
        print("saved")
    """)
    launcher = ftrt("run", "--hang-after-secs", 0.5, "--grace-secs", 0.1, path).ends_with(0)
    assert launcher.stdout.count("saved") == 2 and "hung" not in launcher.stderr


def test_a_retired_replica_is_not_restarted(ftrt, script):
    path = script("""
        from ftrt.errors import Retired
        if replica:
            raise Retired
        wait_for("never")
    """)
    launcher = ftrt("run", "--min-replicas", 2, path).ends_with(86)
    launcher.expect("replica 1 was retired .* it is not restarted")
    assert "restarted replica" not in launcher.stderr
