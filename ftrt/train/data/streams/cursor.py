"""Where a lane stands, as bytes that are data. They are part of checkpoints."""

import io
from typing import Any

import msgspec

from ftrt.ckpt import codec, frames, manifest
from ftrt.ckpt.decoder import Decoder
from ftrt.errors import ConfigError

MAX_LANES = 16_384
MAX_STATE_BYTES = 1 << 20
MAX_BYTES_OF_ALL = 64 << 20
"""Each step sends the states of all lanes to every rank."""


class Cursor(msgspec.Struct, frozen=True, array_like=True):
    """After some of a lane's batches. The loader's position says how many."""

    state: bytes = b""
    """The stream's, before the window that held the last of them. Empty: replay from the start."""
    fingerprint: bytes = b""
    """Of that window's batches so far. Empty if the lane had no batch to give."""
    ended: bool = False
    opening: bytes = b""
    """After the first batch only: the fingerprint of the lane's first samples, unshuffled."""


def pack_state(state: object, lanes: int) -> bytes:
    try:
        encoded = codec.encode(state)
    except codec.UnsupportedState as error:
        cause = str(error).removesuffix(codec.PICKLE_ADVICE).rstrip(". ")
        raise ConfigError(f"a stream's state_dict() must be plain data, but {cause}") from None
    size = len(encoded.manifest) + sum(blob.size_bytes for blob in encoded.blobs)
    if size > (limit := min(MAX_STATE_BYTES, MAX_BYTES_OF_ALL // lanes)):
        raise ConfigError(
            f"a stream's state_dict() takes {size} bytes, and the limit is {limit}: save where its "
            "samples are and not the samples, and shuffle with shuffle_window"
        )
    tensors = [t.detach().cpu().resolve_conj().contiguous() for t in encoded.tensors]
    return b"".join([encoded.manifest, *(frames.memory(t) for t in tensors if t.numel())])


def unpack_state(packed: bytes) -> Any:
    file = io.BytesIO(packed)
    decoder = Decoder(manifest.read(file.read))
    for blob, tensor in zip(decoder.blobs, decoder.tensors, strict=True):
        read = frames.allocate(blob)
        if read.numel() and file.readinto(frames.memory(read)) < read.nbytes:
            raise manifest.BadStream("a stream's state is truncated")
        tensor.copy_(read)
    return decoder.finish()
