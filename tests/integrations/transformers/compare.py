"""What a job must have in common with the stock Trainer's run."""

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
