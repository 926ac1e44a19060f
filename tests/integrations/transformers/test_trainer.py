"""Replicas with kills, against the stock Trainer in one process."""

import json

import pytest

from tests.integrations.transformers.compare import (
    EVERY_3,
    assert_as_stock,
    assert_same_files,
    notes,
    timeless,
)


def test_a_language_model_through_the_death_of_the_replica_that_reports(run):
    options = EVERY_3 | {"save_total_limit": 2, "lr_scheduler_type": "cosine"}
    options |= {"include_num_input_tokens_seen": "non_padding", "eval_on_start": True}
    stock = run.stock("lm", **options)
    assert min(log.get("grad_norm", 1) for log in stock["logs"]) > 0.5, "it must clip"
    assert_as_stock(run.job("lm", deaths=1, kills={0: ("forward", 3)}, **options), stock)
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
    assert stock["logs"][0]["loss"] > 2, "BERT ignores the count, so its batches' losses add up"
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
    assert_as_stock(run.job("sft", deaths=1, kills={2: ("forward", 3)}, **options), stock)
    assert_same_files(run, "adapter_model.safetensors")


@pytest.mark.parametrize("fsdp", [None, True])
def test_replicas_of_two_ranks(run, fsdp):
    options = EVERY_3 | {"load_best_model_at_end": True, "include_num_input_tokens_seen": "all"}
    options |= {"eval_steps": 4, "save_steps": 4}
    stock = run.stock("lm", gradient_accumulation_steps=6, **options)
    options |= {"gradient_accumulation_steps": 3, "fsdp": fsdp}
    results = run.job("lm", 2, 2, deaths=1, kills={1: ("forward", 2)}, **options)
    assert_as_stock(results, stock, processes=4)


def test_bf16_autocasts_and_gives_the_stock_result_to_its_rounding(run):
    options = {"bf16": True, "num_train_epochs": 1, "logging_steps": 1}
    stock, exact = run.stock("lm", **options), run.stock("lm", **options | {"bf16": False})
    results = run.job("lm", 2, **options)
    assert_as_stock(results, stock, processes=2, tolerance=5e-3)
    ours, rounded, unrounded = (result["logs"][0]["loss"] for result in (results[0], stock, exact))
    assert abs(ours - rounded) < abs(ours - unrounded) / 10


def test_fp16_skips_the_steps_that_overflow_and_a_joiner_gets_the_scale(run):
    stock = run.stock("with_a_scaler", logging_steps=12)
    assert stock["scale"] == 2**8
    results = run.job("with_a_scaler", 2, deaths=1, kills={1: ("forward", 3)}, logging_steps=12)
    assert_as_stock(results, stock, processes=2, tolerance=2e-3)
    assert [result["scale"] for result in results] == [stock["scale"]] * 2


def test_a_sick_replica_changes_nothing_and_a_bad_step_can_be_skipped(run):
    options = {"lr_scheduler_type": "constant", "logging_steps": 1, "max_steps": 7}
    stock, results = run.stock("with_nan", **options), run.job("with_nan", 2, **options)
    for result in (stock, *results):  # the skipped step has no loss
        result["logs"] = [log for log in result["logs"] if log.get("step") != 6]
        result["logs"] = [log for log in result["logs"] if "train_loss" not in log]
    assert_as_stock(results, stock, processes=2)


def test_a_loss_that_is_a_plain_mean_with_metrics_and_no_shared_folder(run):
    options = {"num_train_epochs": 1, "scaled": False}
    stock = run.stock("classifier", **options)
    results = run.job("classifier", 2, own_folder=True, **options)
    assert_as_stock(results, stock, processes=2)
    assert not list(run.directory.glob("job/out*/_ftrt*"))


def test_label_smoothing_batch_metrics_and_a_callback_that_ends_epochs(run):
    options = {"label_smoothing_factor": 0.1, "batch_eval_metrics": True}
    options["include_for_metrics"] = ["inputs", "loss"]
    stock = run.stock("customised", **options)
    assert stock["step"] == 4 and stock["logs"][-1]["eval_samples"] == 20
    assert_as_stock(run.job("customised", 2, **options), stock, processes=2)


def test_what_it_cannot_honour_is_refused_by_name(run):
    errors = run.stock("refusals")
    assert len(errors) == 15
    for name, error in errors.items():
        assert "does not support" in error and name in error


def test_a_second_train_is_refused_in_a_job_and_works_without_a_launcher(run):
    ours, stock = (run.stock("in_two_phases", base=base) for base in ("ours", "stock"))
    assert_as_stock([ours], stock, processes=1)
    assert "does not support a second train()" in run.job("twice", 1)[0]


def test_the_example_gives_what_it_does_with_the_stock_import(run):
    run.stock("example")
    run.job("example", 2)
    states = [run.directory / name / "out/trainer_state.json" for name in ("job", "stock")]
    ours, stock = (json.loads(state.read_text())["log_history"] for state in states)
    assert [log["step"] for log in stock if "eval_loss" in log] == [2, 4]
    assert [timeless(log) for log in ours] == [
        pytest.approx(timeless(log), rel=1e-5) for log in stock
    ]
