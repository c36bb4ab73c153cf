"""The files inside a tar, a zip or a folder, one at a time and in memory. Nothing is ever unpacked."""

import tarfile
from collections.abc import Callable, Generator
from contextlib import closing
from typing import IO, cast

from rlhub.core.source import CHUNK_BYTES, Source, is_litter
from rlhub.core.threads import read_ahead
from rlhub.errors import damaged

from .decompress import ChunkReader, Chunks, decompressed, decompressed_head
from .zips import is_zip, open_zip, read_member, unzipping

Members = Generator[tuple[str, bytes], None, None]
Wanted = Callable[[str], bool]

TAR_SUFFIXES = (".tar", ".tar.xz", ".txz", ".tar.gz", ".tgz", ".tar.bz2")


def is_tar(source: Source) -> bool:
    head = source.head()
    # bzip2 gives nothing until a whole block has arrived, so its head cannot be looked into.
    return decompressed_head(head)[257:262] == b"ustar" or (head[:3] == b"BZh" and ".tar" in source.name)


def members(source: Source, wanted: Wanted) -> Members:
    """The name and content of each wanted file: of an archive in its own order, of a folder by name."""

    def keep(name: str) -> bool:
        return not is_litter(name) and wanted(name)

    if source.is_folder:
        yield from ((name, source.path(name).read_bytes()) for name in source.names() if keep(name))
    elif source.name.endswith(TAR_SUFFIXES) or not is_zip(source):
        yield from tar_members(source.chunks(), source.name, keep)
    else:
        yield from _zip_members(source, keep)


def _zip_members(source: Source, wanted: Wanted) -> Members:
    with open_zip(source.path(), source.name) as archive, unzipping(source.name):
        for entry in archive.infolist():
            if not entry.is_dir() and wanted(entry.filename):
                yield entry.filename, read_member(archive, entry)


class _TarStream(ChunkReader):
    """Lets `tarfile` run in its seeking mode, which copies far less than its streaming mode."""

    last_read = b""

    def read(self, size: int | None = -1) -> bytes:
        self.last_read = super().read(size)
        return self.last_read

    def seek(self, offset: int, _whence: int = 0) -> int:
        if offset < self.tell():
            raise tarfile.ReadError("a member overlaps the one before it")
        self.skip(offset - self.tell())
        return self.tell()

    def member(self, size: int) -> Chunks:
        end = self.tell() + size
        while chunk := self.read(min(CHUNK_BYTES, end - self.tell())):
            yield chunk


def tar_members(chunks: Chunks, label: str, wanted: Wanted) -> Members:
    """The wanted regular files of a tar stream, read to its very end. A wanted tar inside it is opened too."""
    stream = _TarStream(chunks, label, lambda stored, name: read_ahead(decompressed(stored, name), depth=6))
    try:
        with closing(stream), tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:") as archive:
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]  # It would grow with the archive.
                if member.isdir() or not wanted(member.name):
                    continue
                if not member.isreg() or member.issparse():
                    raise tarfile.ReadError(f"{member.name} is a link or a special file")
                if member.name.endswith(TAR_SUFFIXES):
                    inner = stream.member(member.size)
                    for name, data in tar_members(inner, f"{label}/{member.name}", _any_file(member, wanted)):
                        yield f"{member.name}/{name}", data
                elif len(data := stream.read(member.size)) == member.size:
                    yield member.name, data
                else:
                    raise tarfile.ReadError(f"it ends inside {member.name}")
            _check_end(stream)
    except tarfile.TarError as error:
        raise damaged(label, error) from error


def _any_file(outer: tarfile.TarInfo, wanted: Wanted) -> Wanted:
    """`wanted` for the inside of a nested tar, which may not nest again."""
    return lambda name: not name.endswith(TAR_SUFFIXES) and wanted(f"{outer.name}/{name}")


def _check_end(stream: _TarStream) -> None:
    # tarfile stops without a word at a missing or broken header, so a cut archive would look whole.
    if stream.last_read != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end marker")
    while chunk := stream.read(CHUNK_BYTES):
        if chunk.strip(b"\0"):
            raise tarfile.ReadError("there is data after its end marker")
