"""Checkpoints through deaths, and resuming from them."""

import os
import shutil

import torch

from tests.integrations.transformers.compare import (
    EVERY_3,
    assert_as_stock,
    assert_same_files,
    notes,
)


def test_one_replica_saves_and_the_next_takes_over_from_one_that_dies_halfway(run):
    stock = run.stock("dying_writer", **EVERY_3)
    assert_as_stock(run.job("dying_writer", deaths=1, **EVERY_3), stock)
    assert_same_files(run)
    assert not list(run.directory.glob("job/out/_ftrt*"))
    for name in ("saved", "pushed"):
        ours, theirs = (notes(run.directory / folder, name) for folder in ("job", "stock"))
        assert [note["what"] for note in ours] == [note["what"] for note in theirs]


def test_a_job_that_loses_every_replica_goes_on_from_its_own_checkpoint(run):
    options = EVERY_3 | {"logging_steps": 5}
    stock = run.stock("lm", **options)
    shutil.copytree(run.directory / "stock/out", run.directory / "job/out")  # these are not its own
    kills = dict.fromkeys(range(2), ("on_step_begin", 4))
    assert_as_stock(run.job("lm", 2, deaths=2, kills=kills, **options), stock, processes=2)
    reported = notes(run.directory / "job", "reported")
    assert [note["step"] for note in reported].count(3) == 1, "it must not have started again"


def test_it_and_the_stock_trainer_resume_from_each_others_checkpoints(run):
    unbroken = run.stock("lm", **EVERY_3)
    resume = {"resume": str(run.directory / "stock/out/checkpoint-3")} | EVERY_3
    resumed = run.stock("lm", folder="resumed", **resume)
    torch.testing.assert_close(resumed["weights"], unbroken["weights"])
    kills = {1: ("on_step_begin", 4)}
    assert_as_stock(run.job("lm", 2, deaths=1, kills=kills, **resume), resumed, processes=2)

    shutil.rmtree(run.directory / "job/out/checkpoint-12")
    back = run.stock("lm", folder="job", resume=True, **EVERY_3)
    assert back["counts"]["steps"] == 3
    torch.testing.assert_close(back["weights"], unbroken["weights"], rtol=0, atol=2e-5)


def test_with_a_checkpointer_a_drained_job_loses_no_step(run):
    stock = run.stock("lm")
    assert run.job("drained", 2) == [143, 143]
    assert_as_stock(run.job("drained", 1, at=None), stock, processes=1)
    assert [note["step"] for note in notes(run.directory / "job", "reported")].count(2) == 1


def test_saving_in_the_first_rank_only_says_what_to_change(run):
    assert "call save_model() in every rank" in run.job("guarded", 1, 2)[0]


def test_a_restarted_replica_outlasts_the_rotation_of_its_checkpoint(run):
    options = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    options |= {"kills": {1: ("forward", 2)}, "num_train_epochs": 3}
    stock = run.stock("slow_to_restart", **options)
    assert_as_stock(run.job("slow_to_restart", 2, deaths=1, **options), stock, 2)
    assert sorted(os.listdir(run.directory / "job" / "out")) == sorted(
        os.listdir(run.directory / "stock" / "out")
    )
