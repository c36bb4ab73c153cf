"""An array's metadata, checked and rewritten so that the zarr library runs no codec that a file names."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from zarr.abc.codec import BytesBytesCodec

from rlhub.errors import FormatError

from .codecs import TEXT, Decoder, decoder_for

_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_SHARDING = "sharding_indexed"


@dataclass(frozen=True)
class Layout:
    """How an array is stored."""

    metadata: dict[str, Any]
    """What zarr is told: the same array, with chunks that are already decompressed."""
    dtype: np.dtype[Any]
    file_shape: tuple[int, ...]
    """The part of the array that one file holds: a chunk, or a shard of chunks."""
    chunk_shape: tuple[int, ...]
    decode: Decoder | None
    """Decompresses a file. It is None for a shard, in which zarr finds the chunks."""


@dataclass(frozen=True)
class _ShardedChunkCodec(BytesBytesCodec):
    """Lets zarr call rlhub's decoder on each chunk of a shard."""

    decoder: Decoder
    is_fixed_size = False

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = chunk_data.to_bytes()
        return chunk_spec.prototype.buffer.from_bytes(self.decoder(data, "A chunk of a shard", len(data)))

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError  # So zarr's own compressors say that the size is unknown.


def checked_layout(metadata: dict[str, Any]) -> Layout:
    """The layout that a `.zarray` or a `zarr.json` describes. An unknown codec is an error."""
    return _format_2(metadata) if metadata["zarr_format"] == 2 else _format_3(metadata)


def _format_2(metadata: dict[str, Any]) -> Layout:
    dtype, chunk = np.dtype(metadata["dtype"]), _checked_shape(metadata["chunks"], metadata["shape"])
    codecs = [codec for codec in (*(metadata.get("filters") or ()), metadata.get("compressor")) if codec]
    fill = metadata.get("fill_value")
    plain = metadata | {
        "dtype": dtype.str,
        "compressor": None,
        "filters": [{"id": TEXT}] if dtype.hasobject else None,
        "order": metadata.get("order", "C"),
        "dimension_separator": metadata.get("dimension_separator") or ".",
        # zarr 2 wrote 0 for every dtype, which zarr 3 refuses for text. It takes None to mean the same.
        "fill_value": None if fill == 0 and dtype.kind not in "biuf" else fill,
    }
    return Layout(plain, dtype, chunk, chunk, decoder_for(codecs, chunk, dtype))


def _format_3(metadata: dict[str, Any]) -> Layout:
    dtype = np.dtype(object if metadata["data_type"] == "string" else metadata["data_type"])
    file_shape = _checked_shape(metadata["chunk_grid"]["configuration"]["chunk_shape"], metadata["shape"])
    if [codec["name"] for codec in metadata["codecs"]] != [_SHARDING]:
        kept, decode = _split_codecs(metadata["codecs"], file_shape, dtype)
        return Layout(metadata | {"codecs": kept}, dtype, file_shape, file_shape, decode)

    shard = metadata["codecs"][0]["configuration"]
    if any(codec["name"] not in ("bytes", "crc32c") for codec in shard["index_codecs"]):
        raise FormatError("the index of its shards uses other codecs than bytes and crc32c. Write it again with those")
    chunk = _checked_shape(shard["chunk_shape"], file_shape)
    kept, decode = _split_codecs(shard["codecs"], chunk, dtype)
    sharding = {"name": _SHARDING, "configuration": shard | {"codecs": [*kept, _ShardedChunkCodec(decode)]}}
    # With whole shards at the edges too, zarr asks for each file once, and not again for each of its chunks.
    shape = [math.ceil(size / side) * side for size, side in zip(metadata["shape"], file_shape, strict=True)]
    return Layout(metadata | {"codecs": [sharding], "shape": shape}, dtype, file_shape, chunk, None)


def _split_codecs(
    codecs: list[dict[str, Any]], chunk: tuple[int, ...], dtype: np.dtype[Any]
) -> tuple[list[dict[str, Any]], Decoder]:
    """The codecs that only arrange values, which are left to zarr, and a decoder for the others."""
    transposes = [codec for codec in codecs if codec["name"] == "transpose"]
    serializer = next((codec for codec in codecs if codec["name"] in ("bytes", TEXT)), _LITTLE_ENDIAN)
    others = [codec for codec in codecs if codec["name"] not in ("transpose", "bytes")]
    configs = [{**codec.get("configuration", {}), "id": codec["name"]} for codec in others]
    return [*transposes, serializer], decoder_for(configs, chunk, dtype)


def _checked_shape(chunk: list[int], shape: Any) -> tuple[int, ...]:
    if len(chunk) != len(shape) or not all(isinstance(side, int) and side > 0 for side in chunk):
        raise FormatError(f"its chunks of shape {chunk} do not fit the shape {list(shape)}. Get a fresh copy")
    return tuple(chunk)
