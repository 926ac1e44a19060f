"""On a GPU: check the Triton kernels, and time them beside a device copy and torchft's kernels.

docs/gpus.md has the machine and the settings of these rows. ftrt reduces with its own share
unquantized, and torchft two FP8 shares. At 64 MiB and below, the launch sets the time.
"""

import json
import subprocess
import sys
from dataclasses import asdict

import torch

from benchmarks import harness
from benchmarks.fp8_kernels import MIB, TWO_SHARES, cases
from benchmarks.harness import Row
from ftrt import kernels
from ftrt.kernels import format, reference

TARGET = 0.85
TARGET_MIB = 1024  # far larger than any L2 cache, and long enough to hide a launch
REPEATS = 20


def _awkward(dtype: torch.dtype) -> list[torch.Tensor]:
    """Every finite 16-bit value, blocks of every magnitude, odd lengths and non-finite values."""
    generator, info = torch.Generator().manual_seed(0), torch.finfo(dtype)
    patterns = torch.arange(-(2**15), 2**15).short()
    every = patterns.view(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)
    noise = torch.rand(4099, dtype=torch.float64, generator=generator) * 2 - 1
    tops = (1.0, 1e-3, info.max, info.tiny, info.tiny / 64, 2.0**-64)
    specials = torch.tensor([0.0, -0.0, 1.0, torch.inf, -torch.inf, torch.nan], dtype=dtype)
    scaled = [(noise[: len(noise) - n] * top).to(dtype) for n, top in enumerate(tops)]
    return [every[every.isfinite()], *scaled, *specials.split(1), specials[:0]]


def _bytes_from(backend, device: torch.device) -> list[torch.Tensor]:
    tensors = [tensor.to(device) for dtype in format.DTYPES for tensor in _awkward(dtype)]
    laid_out = format.lay_out([*tensors, tensors[1][1:]])  # the last is not aligned
    tiles = format.tiles_for(format.blocks_in(laid_out))
    (pieces,) = format.cut(laid_out, [tiles])
    packed = torch.zeros(3, tiles, format.TILE_BYTES, dtype=torch.uint8, device=device)
    for shift in (0, 1):
        rolled = [format.Piece(values.roll(1) if shift else values, n) for values, n in pieces]
        backend.quantize(rolled, packed[shift])
    backend.reduce(pieces, packed[:2], packed[2], 3)
    outputs = [format.Piece(torch.zeros_like(values), blocks) for values, blocks in pieces]
    backend.dequantize(packed[2], outputs)
    results = (*packed, *(values for values, _ in outputs if len(values)))
    return [result.cpu().view(torch.uint8) for result in results]


def check_bytes(device: torch.device) -> None:
    found, expected = _bytes_from(kernels, device), _bytes_from(reference, torch.device("cpu"))
    names = ["quantize", "quantize", "reduce", *["dequantize"] * (len(expected) - 3)]
    for name, ours, right in zip(names, found, expected, strict=True):
        if wrong := int((ours != right).sum()):
            raise RuntimeError(f"{name} differs from the CPU's in {wrong} of {right.numel()} bytes")


def _sampler(device: torch.device, call):
    def sample() -> float:
        start, end = (torch.get_device_module(device).Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(REPEATS):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / REPEATS

    call()
    return sample


def _peer_calls(values: torch.Tensor, tensors: int) -> dict:
    from torchft import quantization

    # Its scales go by rows, so give it long ones. Its reduce covers one rank's half of the input.
    inputs = list(values.clone().view(-1, 4096).chunk(tensors))
    doubled = inputs * 2
    packed = quantization.fused_quantize_into_fp8(inputs, 2)
    shares = quantization.fused_quantize_into_fp8(doubled, 2)
    return {
        "quantize": lambda: quantization.fused_quantize_into_fp8(inputs, 2),
        "dequantize": lambda: quantization.fused_dequantize_from_fp8(inputs, packed, 2),
        TWO_SHARES: lambda: quantization.fused_reduce_fp8(doubled, shares, 2, 0),
    }


def rows(
    device: torch.device, mib: float, dtype: torch.dtype, tensors: int, samples: int, peer=False
):
    values = torch.randn(int(mib * MIB) // dtype.itemsize, dtype=dtype, device=device)
    copy = torch.empty_like(values)
    ours = cases(kernels, values, (2, 8), tensors)
    samplers = {name: _sampler(device, case.call) for name, case in ours.items()}
    samplers["copy"] = _sampler(device, lambda: copy.copy_(values))
    what = f"{mib} MiB of {str(dtype).removeprefix('torch.')} in {tensors} tensor(s)"
    try:
        calls = _peer_calls(values, tensors) if peer else {}
        samplers |= {f"torchft {name}": _sampler(device, call) for name, call in calls.items()}
    except Exception as error:
        print(f"torchft's kernels did not run on {what}: {error!r}", file=sys.stderr)
    seconds = harness.paired(samplers, samples)
    copy_rate = 2 * values.nbytes / seconds["copy"]
    for name, case in ours.items():
        rate = case.bytes_moved / seconds[name]
        theirs = seconds.get(f"torchft {name}")
        targeted = mib == TARGET_MIB and tensors == 1
        yield Row(
            f"{torch.get_device_module(device).get_device_name(device)}: {name}, {what}",
            f"{seconds[name] * 1e6:.0f} µs, {rate / 1e9:.0f} GB/s read and written",
            f"copy {copy_rate / 1e9:.0f} GB/s"
            + (f"; torchft {theirs * 1e6:.0f} µs" if theirs else ""),
            f"{rate / copy_rate:.2f} of copy",
            f"at least {TARGET}" if targeted else "",
            rate / copy_rate >= TARGET if targeted else None,
        )


def work(quick: bool) -> None:
    plan = [(TARGET_MIB, torch.float32, 1)]
    if not quick:
        plan += [(TARGET_MIB, torch.bfloat16, 1), (TARGET_MIB, torch.float32, 128)]
        plan += [(mib, torch.float32, 1) for mib in (4, 64)]
    device, samples = torch.device("cuda", 0), 3 if quick else 11
    check_bytes(device)
    measured = [row for case in plan for row in rows(device, *case, samples, peer=True)]
    print(json.dumps([asdict(row) for row in measured]))


def run(quick: bool = False) -> list[Row]:
    if not torch.cuda.is_available():
        print("PyTorch sees no GPU here, so the saved figures stand.", file=sys.stderr)
        return []
    try:
        environment = harness.environment("torchft")
    except subprocess.CalledProcessError:
        environment = harness.environment("ftrt")
    command = [sys.executable, "-c", f"from benchmarks.fp8_gpu import work; work({quick})"]
    printed = subprocess.check_output(command, env=environment, text=True)
    return [Row(**row) for row in json.loads(printed.splitlines()[-1])]


if __name__ == "__main__":
    harness.main(run)
