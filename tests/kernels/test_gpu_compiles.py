"""What the Triton kernels compile to, which needs no GPU."""

import re
import subprocess

import pytest

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from ftrt.kernels import gpu, gpu_kernels  # noqa: E402

TYPES = {"table": "*i64", "packed": "*u8", "shares": "*u8", "weight": "fp32", "rest": "fp32"}
# Each kernel meets each dtype, and each dtype each architecture.
DTYPES = list(gpu.ELEMENTS)
CASES = [
    (name, arch, DTYPES[(row + column) % 3])
    for row, name in enumerate(["quantize", "reduce", "dequantize"])
    for column, arch in enumerate([80, 90, 100])
]


def compile_for(name, arch, dtype):
    kernel = getattr(gpu_kernels, name)
    constants = {
        "ELEMENT": gpu.ELEMENTS[dtype],
        "HARDWARE": gpu.casts_in_hardware(divmod(arch, 10)),
    }
    signature = {
        name: "constexpr" if name in constants else TYPES.get(name, "i32")
        for name in kernel.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(signature.values())
        if kind.startswith("*")
    }
    source = ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=gpu.options(name))


def cuobjdump(option, path):
    command = [triton.knobs.nvidia.cuobjdump.path, option, path]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(("name", "arch", "dtype"), CASES, ids=str)
def test_machine_code(name, arch, dtype, tmp_path):
    compiled = compile_for(name, arch, dtype)
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(compiled.asm["cubin"])
    sass, ptx = cuobjdump("-sass", cubin), compiled.asm["ptx"]

    # A thread moves all its values in 128-bit accesses.
    threads = 32 * gpu.WARPS[name]
    accesses = gpu_kernels.PROGRAM_BLOCKS * 256 * dtype.itemsize // threads // 16
    instruction = "STG" if name == "dequantize" else "LDG"
    assert len(re.findall(rf"\b{instruction}\.E\.128", sass)) >= accesses
    if name == "dequantize":
        assert "LDG.E.128" in sass

    assert ("cvt.rn.satfinite.e4m3x2.f32" in ptx) == (arch >= 90 and name != "dequantize")
    assert ("cvt.rn.f16x2.e4m3x2" in ptx) == (arch >= 90 and name != "quantize")

    usage = cuobjdump("-res-usage", cubin)
    assert re.search(r"STACK:0 .*LOCAL:0 ", usage), usage
    assert not re.search(r"\b(STL|LDL)\b", sass)

    # Any of these would round differently from the CPU.
    assert not re.search(r"fma\.|\.ftz|\.approx|div\.full|\b(mul|add)\.f32", ptx)
