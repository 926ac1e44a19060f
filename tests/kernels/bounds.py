"""Error bounds that follow from the FP8 format. All arguments are flat float64 magnitudes."""

import torch
from torch.nn.functional import pad

FP32_SLACK = 2.0**-22


def quantization_error(magnitudes):
    """e4m3 has 3 mantissa bits, and subnormals 2**-9 apart; a block's largest becomes 2**8."""
    count = len(magnitudes)
    largest = pad(magnitudes, (0, -count % 256)).view(-1, 256).amax(1).repeat_interleave(256)
    error = torch.maximum(magnitudes * 2**-4, largest[:count] * 2**-18)
    return error + rounding_error(magnitudes, torch.float32) + magnitudes * FP32_SLACK


def rounding_error(magnitudes, dtype):
    info = torch.finfo(dtype)
    return magnitudes.clamp(min=info.tiny) * info.eps / 2


def reduction_error(addends, divisor, dtype):
    """Of `sum(addends) / divisor`: each addend is quantized at most once, and then the result."""
    inputs = sum(
        quantization_error(addend.abs()) / divisor
        + 4 * rounding_error(addend.abs() * len(addends) / divisor, torch.float32)
        for addend in addends
    )
    reduced = (sum(addends) / divisor).abs() + inputs
    result = quantization_error(reduced)
    return inputs + result + rounding_error(reduced + result, dtype)
