"""Streams, and orders other than the default."""

import pytest
import torch

from tests.integrations.transformers.compare import assert_as_stock, notes


@pytest.mark.parametrize(
    ("stream", "replicas", "workers"), [("ordered", 3, 0), ("shuffled", 2, 0), ("plain", 2, 1)]
)
def test_a_stream_gives_the_stock_steps_over_two_epochs(run, stream, replicas, workers):
    options = {"stream": stream, "max_steps": 11, "dataloader_num_workers": workers}
    options |= {"eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 7}
    stock = run.stock("lm", **options)
    assert stock["counts"]["epochs"] == 2
    results = run.job("lm", replicas, deaths=1, kills={0: ("forward", 7)}, **options)
    assert_as_stock(results, stock, replicas)
    if stream == "ordered":
        reads = notes(run.directory / "job", "read")
        assert sum(read["replica"] == 1 for read in reads) < 3 * 43, "lanes share one reading"


def test_a_stream_resumes_from_either_trainers_checkpoint(run):
    options = {"stream": "ordered", "max_steps": 9, "save_strategy": "steps", "save_steps": 4}
    stock = run.stock("lm", **options)
    for checkpoint in ("stock/out/checkpoint-4", "job/out/checkpoint-8"):
        (result,) = run.job("lm", 1, resume=str(run.directory / checkpoint), **options)
        torch.testing.assert_close(result["weights"], stock["weights"], rtol=0, atol=2e-5)


def test_replicas_whose_streams_differ_get_an_error(run):
    with pytest.raises(AssertionError, match="give its shuffle a seed"):
        run.job("lm", 2, stream="unseeded", max_steps=10_000)


def test_grouping_by_length_saves_padding_and_does_not_depend_on_the_replicas(run):
    options = {"train_sampling_strategy": "group_by_length", "gradient_accumulation_steps": 2}
    options |= {"num_train_epochs": 1}
    (alone,) = run.job("lm", 1, **options)
    assert_as_stock(run.job("lm", 2, deaths=1, kills={1: ("forward", 2)}, **options), alone, 2)
    shuffled = run.stock("lm", **options | {"train_sampling_strategy": "random"})
    grouped, mixed = (max(log.get("total_flos", 0) for log in r["logs"]) for r in (alone, shuffled))
    assert 0 < grouped < 0.9 * mixed


@pytest.mark.parametrize(("dataset", "workers"), [("WithSetEpoch", 0), ("Curriculum", 1)])
def test_a_dataset_may_change_with_the_epoch(run, dataset, workers):
    options = {"dataset": dataset, "dataloader_num_workers": workers}
    results = run.job("curriculum", 2, deaths=1, kills={1: ("forward", 3)}, **options)
    assert_as_stock(results, run.stock("curriculum", **options), 2)


def test_a_dataset_whose_length_changes_is_refused(run):
    with pytest.raises(AssertionError, match="it had 21 samples, and has 22"):
        run.job("curriculum", 1, dataset="Growing")


def test_what_makes_a_streams_order_differ_from_the_stock_one_gets_a_warning(run):
    run.job("curriculum", 1, dataset="StreamedCurriculum", max_steps=2, dataloader_num_workers=2)
    log = (run.directory / "job" / "0.0.log").read_text()
    assert "a hook has changed StreamedCurriculum.epoch" in log
    assert "is not divided between its 2 workers" in log
