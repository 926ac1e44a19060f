"""Who writes, and the warning when nobody does."""

import errno
import os
import shutil
import time

import ftrt
from ftrt.coord.monitor.dashboard import metrics
from ftrt.coord.net.admin import fetch_status
from tests.support.processes import tell
from tests.support.waiting import wait_until
from tests.train.saving.training import Training, complaints, job, steps_in


def crashes_after_three_steps(address, directory):
    os.fsync = lambda _: tell("writes")
    training = Training(seed=1)
    with ftrt.Manager(state=training.objects, lighthouse_addr=address, replica_id="a") as manager:
        ftrt.Checkpointer(manager, directory, every=1)
        trained = []
        while len(trained) < 3:
            trained += training.run(manager, manager.current_step() + 1)
        tell("crashes")
        os._exit(1)


def test_a_replica_that_keeps_crashing_is_never_the_writer(tmp_path, processes, new_lighthouse):
    address, training = new_lighthouse(), Training()
    with ftrt.Manager(state=training.objects, lighthouse_addr=address, replica_id="b") as manager:
        ftrt.Checkpointer(manager, tmp_path, every=1)
        training.run(manager, 2)
        for _ in range(2):
            sick = processes.start(crashes_after_three_steps, address, tmp_path)
            while sick.process.is_alive():
                training.run(manager, manager.current_step() + 1)
            assert sick.hear() == "crashes"
        last = manager.current_step()
    assert steps_in(tmp_path) == [last - 2, last - 1, last]


def writes_unless_sick(name, address, directory):
    def broken(_):
        raise OSError(errno.EIO, "a bad mount")

    training = Training()
    with ftrt.Manager(state=training.objects, lighthouse_addr=address, replica_id=name) as manager:
        ftrt.Checkpointer(manager, directory, every=2)
        if name != "c":
            os.fsync = broken
        while True:
            training.run(manager, manager.current_step() + 1)
            time.sleep(0.01)


def test_others_write_when_the_first_replicas_cannot(tmp_path, processes, new_lighthouse):
    address, directory = new_lighthouse(3), tmp_path / "run"
    for name in "abc":
        processes.start(writes_unless_sick, name, address, directory)
    wait_until(lambda: len(steps_in(directory)) >= 3, what="three checkpoints")


def test_a_warning_comes_when_checkpoints_stop_appearing(tmp_path, caplog):
    job(directory := tmp_path / "run", until=20, every=2)
    assert not complaints(caplog, "overdue")
    training = Training()
    with ftrt.Manager(state=training.objects) as manager:
        ftrt.Checkpointer(manager, directory, every=2)
        training.run(manager, 21)
        manager.register_state_dict_fn("unsavable", print, object)
        training.run(manager, 26)
        assert not complaints(caplog, "overdue")
        training.run(manager, 27)
        (warning,) = wait_until(lambda: complaints(caplog, "overdue"))
    assert "at step 26: with every=2, the newest is of step 20" in warning


def test_operators_see_failed_checkpoints_until_one_is_written(tmp_path, new_lighthouse):
    address, directory, training = new_lighthouse(), tmp_path / "run", Training()
    with ftrt.Manager(state=training.objects, lighthouse_addr=address) as manager:
        checkpointer = ftrt.Checkpointer(manager, directory, every=100)
        training.run(manager, 2)
        checkpointer.save()
        directory.rename(tmp_path / "away")
        directory.write_text("")
        training.run(manager, 101)
        status = wait_until(
            lambda: (now := fetch_status(address)).event_counts.get("unsaved") and now
        )
        assert "no checkpoint of step 100 was written" in status.checkpoint_failure
        assert status.health != "training" and status.checkpoint.step == 2
        assert b"ftrt_checkpoint_failing 1.0" in metrics.render(status)
        directory.unlink()
        (tmp_path / "away").rename(directory)
        checkpointer.save()
        wait_until(lambda: not fetch_status(address).checkpoint_failure)


def test_a_directory_that_is_cleared_is_filled_again(tmp_path):
    training = Training()
    with ftrt.Manager(state=training.objects) as manager:
        checkpointer = ftrt.Checkpointer(manager, tmp_path / "run", every=2)
        training.run(manager, 1)
        checkpointer.save()
        (tmp_path / "run").rename(tmp_path / "old")
        shutil.rmtree(tmp_path / "old")
        training.run(manager, 2)
    assert job(tmp_path / "run", until=3)[0] == [2]
