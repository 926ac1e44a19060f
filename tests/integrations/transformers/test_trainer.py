"""Replicas with kills, against the stock Trainer in one process."""

import json

import pytest
import torch
from safetensors.torch import load_file

TIMES = ("runtime", "per_second", "preparation_time")
EVERY_3 = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}


def timeless(log):
    flat = {name: value for name, value in log.items() if not name.endswith(TIMES)}
    return flat | flat.pop("eval_report", {})


def assert_as_stock(results, stock, processes=3, tolerance=2e-5):
    assert len(results) == processes, "every replica must be there at the end"
    for result in results:
        torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
        torch.testing.assert_close(result["weights"], stock["weights"], rtol=0, atol=tolerance)
        for ours, theirs in zip(result["logs"], stock["logs"], strict=True):
            assert timeless(ours) == pytest.approx(timeless(theirs), rel=tolerance, abs=tolerance)
        for name in ("counts", "step", "best"):
            assert result[name] == stock[name]


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if "ftrt_" not in path.name}


def assert_same_files(run, weights="model.safetensors"):
    ours, stock = run.directory / "job", run.directory / "stock"
    for folder in ("out", "final"):
        assert files(ours / folder) == files(stock / folder)
    saved = [load_file(folder / "final" / weights) for folder in (ours, stock)]
    torch.testing.assert_close(*saved, rtol=0, atol=2e-5)


def notes(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def test_a_language_model_through_the_death_of_the_replica_that_reports(run):
    options = EVERY_3 | {"save_total_limit": 2, "lr_scheduler_type": "cosine"}
    options |= {"include_num_input_tokens_seen": "non_padding", "eval_on_start": True}
    stock = run.stock("lm", **options)
    assert min(log.get("grad_norm", 1) for log in stock["logs"]) > 0.5, "it must clip"
    assert_as_stock(run.job("lm", deaths=1, kills={0: ("on_substep_end", 3)}, **options), stock)
    assert_same_files(run)

    ours, theirs = (notes(run.directory / name, "reported") for name in ("job", "stock"))
    assert [note.pop("replica") for note in ours] == [0] * 3 + [1] * (len(ours) - 3)
    assert ours.pop(3) == ours[2], "the next to report repeats what the dead one may have lost"
    assert [note["step"] for note in ours] == [note["step"] for note in theirs]


def test_a_classifier_with_metrics_through_a_death_in_its_evaluation(run):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
    options |= {"num_train_epochs": 2.5, "lr_scheduler_type": "reduce_lr_on_plateau"}
    options["lr_scheduler_kwargs"] = {"patience": 0, "threshold": 0.9}
    stock = run.stock("classifier", **options)
    results = run.job("classifier", deaths=1, kills={0: ("on_prediction_step", 6)}, **options)
    assert_as_stock(results, stock)
    assert_same_files(run)


def test_it_stops_early_and_loads_the_best_lora_with_activation_checkpointing(run):
    options = EVERY_3 | {"load_best_model_at_end": True, "save_total_limit": 1, "patience": 3}
    options |= {"lora": True, "gradient_checkpointing": True, "backwards": True}
    options |= {"num_train_epochs": 5, "learning_rate": 0.03}
    stock = run.stock("lm", **options)
    best, _ = stock["best"]
    assert stock["step"] == best + 9 < 30
    kills = {1: ("on_save", best + 3)}  # its successor must take over a patience that is part spent
    assert_as_stock(run.job("lm", deaths=1, kills=kills, **options), stock)
    assert_same_files(run, "adapter_model.safetensors")


def test_trl_logs_the_metrics_of_all_replicas(run):
    options = EVERY_3 | {"metric_for_best_model": "mean_token_accuracy", "logging_steps": 4}
    stock = run.stock("sft", **options)
    assert {"entropy", "num_tokens", "mean_token_accuracy"} < stock["logs"][1].keys()
    assert_as_stock(run.job("sft", deaths=1, kills={2: ("on_step_begin", 3)}, **options), stock)
    assert_same_files(run, "adapter_model.safetensors")


@pytest.mark.parametrize("fsdp", [None, True])
def test_replicas_of_two_ranks(run, fsdp):
    options = EVERY_3 | {"load_best_model_at_end": True, "include_num_input_tokens_seen": "all"}
    stock = run.stock("lm", gradient_accumulation_steps=6, num_train_epochs=3, **options)
    options |= {"gradient_accumulation_steps": 3, "num_train_epochs": 3, "fsdp": fsdp}
    results = run.job("lm", 2, 2, deaths=1, kills={1: ("on_step_begin", 2)}, **options)
    assert_as_stock(results, stock, processes=4)
