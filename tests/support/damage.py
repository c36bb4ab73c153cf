"""Files with one part garbled."""

import io
import zipfile

import h5py


def _flipped(data, position):
    return data[:position] + bytes(255 - byte for byte in data[position : position + 4]) + data[position + 4 :]


def with_corrupt_dataset(data, name):
    """A compressed HDF5 file with the first chunk of one dataset garbled."""
    with h5py.File(io.BytesIO(data)) as file:
        chunk = file[name].id.get_chunk_info(0)
    return _flipped(data, chunk.byte_offset + chunk.size // 2)


def with_corrupt_member(data, name):
    """A zip with one member garbled near its end."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entry = archive.getinfo(name)
    return _flipped(data, entry.header_offset + 30 + len(name) + entry.compress_size - 10)
