"""examples/train_accelerate.py, against Accelerate's own loop in one process."""

import pytest
import torch
from safetensors.torch import load_file

from ftrt.launch.demo_text import CONTEXT, load_text


@pytest.mark.parametrize(
    ("replicas", "ranks", "precision", "tolerance"),
    [(3, 1, "no", 1e-9), (2, 2, "no", 1e-9), (2, 1, "bf16", 5e-3)],
)
def test_with_a_replica_killed_it_trains_as_the_stock_loop(
    run, tmp_path, replicas, ranks, precision, tolerance
):
    (text := tmp_path / "text").write_text(load_text()[: 52 * CONTEXT])
    options = {"text": str(text), "precision": precision}
    stock = run.stock("stock", **options)
    results = run.job("example", replicas=replicas, ranks=ranks, **options)

    assert 1 not in results[0]["losses"] and len(results[0]["losses"]) > 1, "it must have rejoined"
    assert results[-1]["losses"] == pytest.approx(stock["losses"], abs=max(tolerance, 1e-6))
    saved = load_file(tmp_path / "job" / "out" / "model.safetensors")
    torch.testing.assert_close(saved, dict(stock["weights"]), rtol=0, atol=tolerance)
    for result in results:
        torch.testing.assert_close(dict(result["weights"]), saved, rtol=0, atol=0)


def test_accumulation_that_a_variable_turns_on_is_refused(run):
    said = run.stock("complaint", variables={"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"})
    assert "gradient_accumulation_steps is not supported" in said
