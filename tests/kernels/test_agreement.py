"""The three back ends give the same bytes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ftrt import kernels
from ftrt.kernels import reference
from tests.kernels.cases import assert_matches_reference, every_code, flats


def check(backend, examples, device="cpu"):
    @settings(max_examples=examples)
    @given(st.lists(flats(), min_size=1, max_size=4), st.integers(0, 3), st.integers(1, 7))
    @example([every_code()], 1, 2)
    @example([torch.linspace(-3, 5, 9000).to(dtype) for dtype in kernels.DTYPES], 2, 3)
    @example([torch.full((n,), n / 7) for n in (1, 0, 300, 2, 4097, 3, 4)], 1, 1)
    @example(
        [torch.full((3,), torch.finfo(dtype).max, dtype=dtype) for dtype in kernels.DTYPES], 2, 1
    )
    def agrees(tensors, share_count, divisor):
        assert_matches_reference(backend, tensors, share_count, divisor, device)

    agrees()


def python(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_numba():
    pytest.importorskip("numba")
    assert kernels.backend_for("cpu") is not reference
    check(kernels, examples=200)


def test_numba_over_many_runs_of_the_reference():
    values = torch.randn(300_001, generator=torch.Generator().manual_seed(0))
    assert_matches_reference(kernels, [values, values.bfloat16()], 2, 3)


def test_triton_under_its_interpreter():
    pytest.importorskip("triton")
    # Triton reads the variable as it is imported.
    code = (
        "from tests import conftest; from tests.kernels.test_agreement import check;"
        "from ftrt.kernels import gpu; check(gpu, examples=30)"
    )
    python(code, TRITON_INTERPRET="1", PYTHONWARNINGS="ignore::RuntimeWarning")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", [kernels, reference])
def test_on_a_gpu(backend):
    check(backend, examples=200, device="cuda")


def test_without_numba_the_reference_serves_and_says_so():
    code = """
import sys
from ftrt import kernels
assert not {"numba", "triton", "zmq", "msgspec"} & set(sys.modules)
sys.modules["numba"] = None
assert kernels.backend_for("cpu").__name__ == "ftrt.kernels.reference"
"""
    assert "ftrt[numba]" in python(code)
