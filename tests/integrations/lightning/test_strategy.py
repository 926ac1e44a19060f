"""A job with the Strategy, against Lightning's own trainer in one process."""

import csv
import signal

import pytest
import torch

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
    stock = run.stock(schedule=schedule, **options)
    ranks = run.job(schedule=schedule, fault=fault, **options)
    assert stock["place"][0] > 12
    assert_one_left_and_came_back(ranks)
    assert_same_run(run, ranks, stock)
