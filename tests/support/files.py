"""The bytes of containers, and files from bytes."""

import io
import json
import tarfile
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def hdf5_bytes(tree, **storage):
    """Dicts become groups, and a name that starts with @ an attribute."""

    def fill(group, members):
        for name, value in members.items():
            if name.startswith("@"):
                group.attrs[name[1:]] = value
            elif isinstance(value, dict):
                fill(group.create_group(name), value)
            else:
                group.create_dataset(name, data=value, **(storage if np.ndim(value) else {}))

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        fill(file, tree)
    return buffer.getvalue()


def zip_bytes(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def parquet_bytes(table, **options):
    """`table` is Arrow's, or a list of rows."""
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else table, buffer, **options)
    return buffer.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def npy_bytes(value):
    buffer = io.BytesIO()
    np.save(buffer, value, allow_pickle=True)
    return buffer.getvalue()


def npz_bytes(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


def tar_bytes(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_parquet(path, table):
    return written(path, parquet_bytes(table))
