"""Small files that ask for much. Each is loaded in a process with a cap on memory and time."""

import bz2
import gzip
import io
import json
import pickle
import struct
import tarfile
import zipfile
import zlib

import h5py
import imagecodecs
import numpy as np
import pyarrow
import pytest
import zstandard
from pyarrow import feather, parquet
from rlhub.converters._common.arrow import read_table

import rlhub
from benchmarks.writers.tfds_features import group, image, tensor
from rlhub.core.source import LocalSource
from rlhub.errors import FormatError, LimitError

from support.files import npy_bytes, written
from support.processes import output_of
from support.procgen import procgen_episode
from support.rlds import features, record, write_rlds
from support.stored import published

CAPPED = """
import sys, rlhub
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
filled = {"missing_chunks": "fill"} if sys.argv[2] == "zarr" else None
try:
    rlhub.load_dataset(sys.argv[1], format=sys.argv[2] or None, format_options=filled)
except rlhub.RlhubError as error:
    print(type(error).__name__, error)
"""
MEMBER = "bigfish/20230329T100243_0_10_10_1.00.npy"
ZEROS = gzip.compress(bytes(1 << 24), 6) * 256
"""4 GiB."""


def tar_of_zeros(path, kind=tarfile.REGTYPE):
    entry = tarfile.TarInfo(MEMBER)
    entry.size, entry.type = 4 << 30, kind
    path.write_bytes(gzip.compress(entry.tobuf(tarfile.GNU_FORMAT)) + ZEROS)
    return "gendgrl"


def tar_with_an_endless_name(path):
    return tar_of_zeros(path, tarfile.GNUTYPE_LONGNAME)


def gzipped_pickle(path):
    path.write_bytes(gzip.compress(b"\x80\x04") + ZEROS)
    return "pickle"


def zip_member(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(MEMBER, b"x")
        archive.filelist[0].file_size = 3 << 30
    return "gendgrl"


def pickle_of_shared_lists(path):
    tree = [0.0] * 1000
    for _ in range(3):
        tree = [tree] * 1000
    path.write_bytes(pickle.dumps([{"observations": tree, "actions": tree, "rewards": tree}]))
    return ""


def pickle_with_a_far_memo(path):
    path.write_bytes(b"\x80\x04]r" + struct.pack("<I", 2**31) + b".")
    return "pickle"


def hdf5_that_was_never_written(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("observations", (10**11, 8), "f4", chunks=(1000, 8))
        for name in ("actions", "rewards", "terminals"):
            file.create_dataset(name, (10**11,), "f4", chunks=(1000,))
    return ""


def hdf5_of_shared_groups(path):
    with h5py.File(path, "w") as file:
        file["actions"] = file["rewards"] = file["terminals"] = np.zeros(3)
        below = file.create_group("level")
        for level in range(30):
            group = file.create_group(f"level{level}" if level < 29 else "observations")
            group["a"] = group["b"] = below
            below = group
    return ""


def zarr_without_chunks(path):
    import zarr

    group = zarr.create_group(path, zarr_format=2)
    group.create_array("meta/episode_ends", data=np.arange(1, 101) * 10**7)
    for name in ("state", "action"):
        group.create_array(f"data/{name}", shape=(10**9, 2), chunks=(10**5, 2), dtype="f4", fill_value=0)
    return "zarr"


def parquet_of_runs(path):
    table = pyarrow.table(dict.fromkeys(("obs", "action", "reward", "done"), np.zeros(1 << 23, np.int8)))
    pages = {"max_rows_per_page": 1 << 23} if "max_rows_per_page" in parquet.ParquetWriter.__doc__ else {}
    with parquet.ParquetWriter(path, table.schema, write_statistics=False, **pages) as writer:
        for _ in range(5):
            writer.write_table(table, row_group_size=1 << 23)
    return ""


def repeated(text, times):
    return pyarrow.DictionaryArray.from_arrays(np.zeros(times, np.int32), [text])


def parquet_with(path, column):
    table = pyarrow.table({"obs": column} | dict.fromkeys(("actions", "rewards", "dones"), np.zeros(len(column))))
    parquet.write_table(table, path, store_schema=False, compression="zstd", dictionary_pagesize_limit=1 << 24)


def parquet_of_repeated_text(path):
    parquet_with(path, repeated("x" * 100_000, 50_000))
    return "table"


def parquet_of_repeated_text_in_one_row(path):
    parquet_with(path, pyarrow.ListArray.from_arrays([0, 50_000], repeated("x" * 100_000, 50_000)))
    return "rllib"


def parquet_of_shared_prefixes(path):
    table = pyarrow.table({"obs": pyarrow.chunked_array([pyarrow.array(["x" * 100_000] * 100)] * 200)})
    parquet.write_table(table, path, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY", write_statistics=False)
    return "table"


def minari_with(path, column, batches, compression=None):
    written(path / "data/metadata.json", json.dumps({"data_format": "arrow", "total_episodes": 1}))
    written(path / "data/0/metadata.json", "{}")
    table, options = pyarrow.table({"observations": column}), pyarrow.ipc.IpcWriteOptions(compression=compression)
    with pyarrow.ipc.new_file(path / "data/0/part-0.arrow", table.schema, options=options) as writer:
        for _ in range(batches):
            writer.write_table(table)
    return "minari"


def arrow_of_compressed_zeros(path):
    return minari_with(path, np.zeros(1 << 24, np.uint8), 128, "zstd")


def arrow_of_repeated_text(path):
    return minari_with(path, repeated("x" * 100_000, 50_000), 1)


def deep_json(path):
    path.write_text('{"obs": ' + "[" * 100_000 + "]" * 100_000 + ', "action": 1}\n')
    return "table"


def endless_line(path, start=b"obs,action,reward\n1,2,3\n1,2,"):
    path.write_bytes(gzip.compress(start + b"1" * 70_000) + ZEROS)
    return "table"


def endless_line_of_rllib(path):
    endless_line(path, b'{"type": "SampleBatch", "obs": ')
    return "rllib"


def zarr_with_a_chunk(path, codec, chunk, dtype="f4"):
    import zarr

    root = zarr.create_group(path, zarr_format=2)
    root.create_array("meta/episode_ends", data=np.array([4]))
    root.create_array("data/state", data=np.ones(4, "f4"))
    described = json.loads((path / "data/state/.zarray").read_text())
    (path / "data/state/.zarray").write_text(json.dumps(described | {"compressor": {"id": codec}, "dtype": dtype}))
    (path / "data/state/0").write_bytes(chunk)
    return "zarr"


def zlib_of_zeros(size):
    packer = zlib.compressobj(1)
    return b"".join([*(packer.compress(bytes(1 << 24)) for _ in range(size >> 24)), packer.flush()])


def zarr_gzip_chunk(path):
    return zarr_with_a_chunk(path, "gzip", ZEROS)


def zarr_zlib_chunk(path):
    return zarr_with_a_chunk(path, "zlib", zlib_of_zeros(320 << 20))


def zarr_bz2_chunk(path):
    return zarr_with_a_chunk(path, "bz2", bz2.compress(bytes(1 << 24)) * 256)


def zarr_zstd_chunk(path):
    return zarr_with_a_chunk(path, "zstd", zstandard.compress(bytes(1 << 24)) * 256)


def zarr_lz4_chunk(path):
    return zarr_with_a_chunk(path, "lz4", struct.pack("<I", 2**31 - 1) + bytes(20))


def zarr_blosc_chunk(path):
    return zarr_with_a_chunk(path, "blosc", b"\2\1\1\4" + struct.pack("<III", 2**31 - 99, 1 << 16, 32) + bytes(16))


def zarr_jpeg_xl_chunk(path):
    image = imagecodecs.jpegxl_encode(np.zeros((4096, 4096, 3), np.uint8), lossless=True, effort=1)
    return zarr_with_a_chunk(path, "imagecodecs_jpegxl", image)


def zarr_of_countless_texts(path):
    return zarr_with_a_chunk(path, "vlen-utf8", struct.pack("<I", 2**31 - 1) + bytes(20), "O")


def zarr_with_shards(path, rows, shard_rows, chunk_rows, shard):
    import zarr

    root = zarr.create_group(path)
    root.create_array("meta/episode_ends", data=np.arange(shard_rows, rows + 1, shard_rows))
    plain = zarr.codecs.ShardingCodec(
        chunk_shape=(chunk_rows, 1024),
        codecs=[zarr.codecs.BytesCodec(), zarr.codecs.GzipCodec()],
        index_codecs=[zarr.codecs.BytesCodec()],
    )
    root.create_array(
        "data/state", shape=(rows, 1024), chunks=(shard_rows, 1024), dtype="f4", serializer=plain, compressors=None
    )
    for number in range(rows // shard_rows):
        (folder := path / f"data/state/c/{number}").mkdir(parents=True)
        (folder / "0").write_bytes(shard)
    return "zarr"


def zarr_gzip_chunk_in_a_shard(path):
    return zarr_with_shards(path, 4, 4, 4, ZEROS + struct.pack("<QQ", 0, len(ZEROS)))


def zarr_empty_shard(path):
    return zarr_with_shards(path, 66_000, 66_000, 66_000, b"\xff" * 16)


def zarr_shard_of_countless_chunks(path):
    return zarr_with_shards(path, 1 << 30, 1 << 30, 1, b"\xff" * 16)


def rlds_with(path, observation, values):
    write_rlds(
        path,
        features(observation=group(state=observation)),
        train=[[record(rows=len(values), **{"observation/state": values})]],
    )
    return "rlds"


def rlds_of_zlib_values(path):
    return rlds_with(path, tensor("uint8", 1 << 24, encoding="zlib"), [zlib.compress(bytes(1 << 24))] * 256)


def rlds_of_blank_images(path):
    from PIL import Image

    Image.new("P", (4096, 4096)).save(file := io.BytesIO(), "PNG")
    return rlds_with(path, image("uint8", 4096, 4096, 3), [file.getvalue()] * 100)


BOMBS = {
    tar_of_zeros: "would unpack",
    tar_with_an_endless_name: "would unpack",
    gzipped_pickle: "would unpack",
    zip_member: "would unpack",
    pickle_of_shared_lists: "would unpack",
    pickle_with_a_far_memo: "more than its own size",
    hdf5_that_was_never_written: "would unpack",
    hdf5_of_shared_groups: "10,000 fields",
    zarr_without_chunks: "would unpack",
    parquet_of_runs: "would unpack",
    parquet_of_repeated_text: "would unpack",
    parquet_of_repeated_text_in_one_row: "would unpack",
    parquet_of_shared_prefixes: "would unpack",
    arrow_of_compressed_zeros: "would unpack",
    arrow_of_repeated_text: "would unpack",
    deep_json: "Error",
    endless_line: "would unpack",
    endless_line_of_rllib: "would unpack",
    zarr_gzip_chunk: "would unpack",
    zarr_zlib_chunk: "would unpack",
    zarr_bz2_chunk: "would unpack",
    zarr_zstd_chunk: "would unpack",
    zarr_lz4_chunk: "would unpack",
    zarr_blosc_chunk: "would unpack",
    zarr_jpeg_xl_chunk: "buffer is smaller",
    zarr_of_countless_texts: "would unpack",
    zarr_gzip_chunk_in_a_shard: "would unpack",
    zarr_empty_shard: "would unpack",
    zarr_shard_of_countless_chunks: "chunks for one row",
    rlds_of_zlib_values: "would unpack",
    rlds_of_blank_images: "would unpack",
}


@pytest.mark.parametrize("make", BOMBS, ids=lambda make: make.__name__)
def test_a_quick_refusal_under_a_cap(make, tmp_path, cache):
    format = make(tmp_path / "data")
    assert BOMBS[make] in output_of("-c", CAPPED, tmp_path / "data", format, timeout=30)
    assert not published(cache)


def test_empty_shards_count_towards_the_limit_of_their_array(tmp_path, monkeypatch):
    monkeypatch.setattr("rlhub.converters.zarr.arrays.ARRAY", (1 << 20, 2_000))
    zarr_with_shards(tmp_path / "data", 640, 64, 64, b"\xff" * 16)
    with pytest.raises(FormatError, match="data/state would unpack"):
        rlhub.load_dataset(tmp_path / "data")


def ordinary_table():
    """By the footer alone, its texts could be any size."""
    rows = 30_000
    texts = pyarrow.array([None if row % 7 == 0 else f"task number {row}" for row in range(rows)])
    lists = pyarrow.ListArray.from_arrays(np.arange(rows + 1), texts)
    nested = pyarrow.StructArray.from_arrays([texts, lists], ["text", "texts"])
    same = repeated("pick up the cube" * 9, rows)
    return pyarrow.table({"x": np.arange(rows), "text": texts, "in.side": nested, "same": same})


@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_ordinary_text_in_parquet_is_within_the_limits(tmp_path, encoding):
    options = {"use_dictionary": ["same"], "column_encoding": {"text": encoding}} if encoding else {}
    parquet.write_table(table := ordinary_table(), tmp_path / "a.parquet", row_group_size=20_000, **options)
    assert read_table(LocalSource(tmp_path), "a.parquet").to_pylist() == table.to_pylist()


@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
def test_ordinary_arrow_files_are_within_the_limits(tmp_path, compression):
    feather.write_feather(table := ordinary_table(), tmp_path / "a.arrow", compression, chunksize=20_000)
    assert read_table(LocalSource(tmp_path), "a.arrow").equals(table)


def test_a_trusted_file_may_pass_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr("rlhub.core.limits.check_expansion.__defaults__", ((1000, 2),))
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(MEMBER, npy_bytes(procgen_episode(10) | {"observations": np.ones((11, 3, 64, 64), np.uint8)}))
    with pytest.raises(LimitError, match="RLHUB_TRUST_SIZES=1"):
        rlhub.load_dataset(tmp_path / "data.zip", format="gendgrl")
    monkeypatch.setenv("RLHUB_TRUST_SIZES", "1")
    assert len(rlhub.load_dataset(tmp_path / "data.zip", format="gendgrl")) == 10


def test_too_many_fields_and_too_deep_a_nest(tmp_path):
    deep = np.zeros(2)
    for _ in range(40):
        deep = {"a": deep}
    for observations in (deep, dict.fromkeys(range(10_001), np.zeros(2))):
        with pytest.raises(FormatError, match="more than"):
            rlhub.from_episodes([{"observations": observations}], tmp_path / "data")
