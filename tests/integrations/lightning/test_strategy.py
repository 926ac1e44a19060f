"""A job with the Strategy, against Lightning's own trainer in one process."""

import csv
import signal

import pytest
import torch

from ftrt.launch.demo_text import load_text

BEST_TWO = {"monitor": "val_loss", "save_top_k": 2, "save_last": True}


def rows_of(folder):
    tables = sorted(folder.glob("lightning_logs/*/metrics.csv"))
    rows = [row for table in tables for row in csv.DictReader(table.read_text().splitlines())]
    return [{name: float(value) for name, value in row.items() if value} for row in rows]


def files_of(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("lightning_logs/**/*"))


def assert_same_result(ranks, stock):
    for rank in ranks:
        torch.testing.assert_close(rank["weights"], ranks[0]["weights"], rtol=0, atol=0)
        torch.testing.assert_close(rank["weights"], stock["weights"], rtol=0, atol=1e-9)
        assert rank["place"] == stock["place"]
        assert rank["lr"] == pytest.approx(stock["lr"], rel=1e-12)


def assert_same_run(run, ranks, stock):
    """The same weights, rows in the log, and files, each of which was written once."""
    assert_same_result(ranks, stock)
    ours, theirs = run.directory / "job", run.directory / "stock"
    for rank in ranks:
        assert rank["metrics"] == pytest.approx(stock["metrics"], abs=1e-6)
        assert rank["best"] == stock["best"]
    assert rows_of(theirs)
    assert rows_of(ours) == [pytest.approx(row, abs=1e-6) for row in rows_of(theirs)]
    assert files_of(ours) == files_of(theirs)
    assert (ours / "saves").read_text() == (theirs / "saves").read_text()
    for name in ["after.ckpt", *(name for name in files_of(ours) if name.endswith(".ckpt"))]:
        saved = [torch.load(folder / name)["state_dict"] for folder in (ours, theirs)]
        torch.testing.assert_close(*saved, rtol=0, atol=1e-9)


def assert_one_left_and_came_back(ranks, replicas=3):
    first_steps = sorted(rank["steps"][0][0] for rank in ranks)
    assert first_steps[0] == 1 and first_steps[-1] > 2
    sizes = [size for _, size in max((rank["steps"] for rank in ranks), key=len)]
    assert replicas - 1 in sizes and sizes[-1] == replicas


@pytest.mark.parametrize(
    ("fault", "schedule"),
    [
        (("backward", 5), "cycle"),
        (("validation", 6), "plateau"),
        (("save", 6), "epoch"),
        (("backward", 4, signal.SIGTERM), "step"),
    ],
    ids=["killed in a step", "killed in validation", "killed while saving", "drained"],
)
def test_with_the_writing_replica_lost_a_job_trains_logs_saves_and_stops_as_one_process(
    run, fault, schedule
):
    options = {"max_epochs": 12, "gradient_clip_val": 0.3, "patience": 3, "saving": BEST_TWO}
    options["metrics"] = fault == ("backward", 5)  # they are slow
    stock = run.stock(schedule=schedule, **options)
    ranks = run.job(schedule=schedule, fault=fault, **options)
    assert stock["place"][0] > 12
    assert_one_left_and_came_back(ranks)
    assert_same_run(run, ranks, stock)


@pytest.mark.parametrize("loader", ["curriculum_loader", "curriculum_in_a_worker"])
def test_a_hook_may_change_the_dataset_between_epochs(run, loader):
    options = {"loader": loader, "extras": ["ScalesTheData"], "max_epochs": 4}
    assert_same_result(run.job(replicas=2, fault=("backward", 4), **options), run.stock(**options))


def test_a_stream_with_several_workers_has_the_order_of_one_and_says_so(run):
    ranks = run.job(replicas=1, loader="stream_in_two_workers", max_epochs=1)
    assert_same_result(ranks, run.stock(loader="streaming_loader", max_epochs=1))
    assert "not divided between its 2 workers" in (run.directory / "job" / "0.0.log").read_text()


def test_a_hook_that_changes_a_stream_gets_a_warning(run):
    run.job(replicas=1, loader="streaming_loader", extras=["ScalesTheData"], max_epochs=1)
    assert "a hook has changed Stream.scale" in (run.directory / "job" / "0.0.log").read_text()


def test_more_replicas_than_batches_get_a_warning_and_the_same_result(run):
    options = {"max_steps": 12, "accumulate_grad_batches": 1}
    assert_same_run(run, run.job(replicas=2, **options), run.stock(**options))
    assert "ranks have nothing to do" in (run.directory / "job" / "0.0.log").read_text()


def test_nan_from_a_sick_replica_reaches_neither_the_weights_nor_the_log(run):
    ranks = run.job(max_epochs=3, spoilt=[(1, 5, "1")])
    assert dict(ranks[1]["steps"])[5] == 2, "only the two others count in that step"
    assert_same_run(run, ranks, run.stock(max_epochs=3))


def test_a_step_that_is_bad_in_every_replica_can_be_skipped(run):
    spoilt = [(epoch, 5, replica) for epoch in (0, 1) for replica in "01"]
    ranks = run.job(replicas=2, max_epochs=2, spoilt=spoilt, on_bad_batch="skip")
    stock = run.stock(max_epochs=2, skipped=range(4, 8))
    assert_same_result(ranks, stock)
    assert ranks[0]["metrics"] == pytest.approx(stock["metrics"], abs=1e-6)


@pytest.mark.parametrize(
    ("loader", "limit"),
    [("sampled_loader", 9), ("streaming_loader", 1.0)],
    ids=["sampler", "stream"],
)
def test_other_kinds_of_data_give_the_same_steps_through_a_kill_and_a_resume(run, loader, limit):
    options = {"loader": loader, "max_epochs": 4, "limit_train_batches": limit, "schedule": "epoch"}
    options["saving"] = {"every_n_train_steps": 4, "save_top_k": -1, "filename": "{step}"}
    stock = run.stock(**options)
    ranks = run.job(replicas=2, fault=("backward", 4), **options)
    assert_one_left_and_came_back(ranks, replicas=2)
    assert_same_run(run, ranks, stock)
    (path,) = (run.directory / "job").glob("**/step=4.ckpt")
    ranks = run.job(folder="resumed", replicas=2, fault=("backward", 5), ckpt_path=path, **options)
    assert_same_result(ranks, stock)


def test_a_stream_that_shuffles_itself_trains_each_sample_once_an_epoch(run):
    for counts in run.job("count_shuffled", replicas=2, fault=("backward", 4)):
        assert counts == pytest.approx([4] * 38)


def test_with_two_ranks_in_a_replica(run):
    options = {"max_epochs": 4, "saving": {"save_last": "link", "every_n_train_steps": 4}}
    options["metrics"] = True
    stock = run.stock(**options)
    ranks = run.job(replicas=2, ranks=2, fault=("backward", 4), **options)
    assert_one_left_and_came_back(ranks, replicas=2)
    assert_same_run(run, ranks, stock)


def test_callbacks_that_keep_weights_or_thaw_layers_carry_on_in_a_joiner(run):
    options = {"max_steps": 17, "extras": ["Averaging", "Thawing"], "schedule": "epoch"}
    options |= {
        "val_check_interval": 3,
        "saving": BEST_TWO,
        "limit_train_batches": 9,
        "skipped": [6],
    }
    stock = run.stock(**options)
    ranks = run.job(replicas=2, fault=("backward", 5), **options)
    assert_one_left_and_came_back(ranks, replicas=2)
    assert_same_run(run, ranks, stock)


def test_a_gradient_scaler_skips_the_same_steps(run):
    stock = run.stock(max_epochs=5, scaler=True, gradient_clip_val=0.3)
    ranks = run.job(
        replicas=2, fault=("backward", 4), max_epochs=5, scaler=True, gradient_clip_val=0.3
    )
    assert stock["scaler"]["scale"] < 2**22
    for rank in ranks:
        assert rank["scaler"] == stock["scaler"]
        torch.testing.assert_close(rank["weights"], stock["weights"], rtol=0, atol=1e-3)


def test_all_stop_together_when_one_batch_or_one_clock_says_so(run):
    stock = run.stock(max_epochs=4, extras=["StopsInOneBatch"])
    assert stock["place"] == (4, 2, 16)
    assert_same_run(run, run.job(max_epochs=4, extras=["StopsInOneBatch"]), stock)

    ranks = run.job(folder="timed", replicas=2, max_epochs=4, extras=["OneFastClock"])
    assert 5 <= ranks[0]["place"][0] <= 8
    assert_same_result(ranks, ranks[0])


@pytest.mark.parametrize(
    ("saving", "options", "step"),
    [
        ({"every_n_train_steps": 4}, {"metrics": True}, 4),
        ({"every_n_train_steps": 6}, {}, 6),
        ({}, {}, 6),
        ({}, {"val_check_interval": 7}, 4),
    ],
    ids=["in mid-epoch", "before an epoch's end", "in an epoch's end", "in mid-step"],
)
def test_a_job_that_resumes_a_lightning_checkpoint_ends_as_an_unbroken_run(
    run, saving, options, step
):
    options |= {"max_epochs": 4, "schedule": "plateau"}
    stock = run.stock(**options)
    saving |= {"save_top_k": -1, "dirpath": "saved", "filename": "{step}"}
    run.job(replicas=1, folder="first", saving=saving, **options)
    path = run.directory / "first" / "saved" / f"step={step}.ckpt"
    ranks = run.job(replicas=1, ckpt_path=path, enable_progress_bar=step == 4, **options)
    assert ranks[0]["steps"][0][0] == step + 1
    assert_same_result(ranks, stock)
    ours, theirs = rows_of(run.directory / "job"), rows_of(run.directory / "stock")
    assert len(ours) > 8
    assert ours == [pytest.approx(row, abs=1e-6) for row in theirs[-len(ours) :]]


def test_a_job_goes_on_from_a_checkpoint_of_the_stock_trainer_that_max_steps_ended(run):
    run.stock(folder="first", max_steps=4, saving={"dirpath": "."})
    (path,) = (run.directory / "first").glob("epoch*.ckpt")
    assert_same_result(run.job(replicas=2, max_steps=8, ckpt_path=path), run.stock(max_steps=8))


def test_a_checkpointer_resumes_the_job_and_its_log(run):
    stock = run.stock(max_steps=10)
    run.job(replicas=1, max_steps=4, checkpointer=True)
    ranks = run.job(replicas=2, max_steps=10, checkpointer=True)
    assert ranks[0]["steps"][0][0] == 5
    assert_same_result(ranks, stock)
    losses = [
        [row["loss_step"] for row in rows_of(run.directory / folder) if "loss_step" in row]
        for folder in ("job", "stock")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-9)


def test_the_example_gives_the_same_model_through_a_kill_as_in_one_replica(run, tmp_path):
    (text := tmp_path / "text").write_text(load_text()[:3200])
    arguments = ["--text", str(text), "--epochs", "6"]
    (alone,) = run.job("example", folder="alone", replicas=1, killed_at=0, arguments=arguments)
    ranks = run.job("example", replicas=2, killed_at=2, arguments=arguments)
    assert_one_left_and_came_back(ranks, replicas=2)
    for rank in ranks:
        torch.testing.assert_close(rank["weights"], alone["weights"], rtol=0, atol=1e-9)
    ours, theirs = (rows_of(tmp_path / name / "lightning_run") for name in ("job", "alone"))
    assert len(ours) > 12 and ours == [pytest.approx(row, abs=1e-9) for row in theirs]


def test_what_it_cannot_honour_is_refused_by_name_before_any_step(run):
    for name, outcome in run.stock("refusals").items():
        assert outcome, f"{name} was accepted"
        error, steps = outcome
        assert error.startswith("MisconfigurationException: ftrt's Strategy does not support")
        assert name in error and steps == 0
