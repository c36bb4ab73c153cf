"""A file or a folder as a converter sees it, whether it is on disk or still to be fetched."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any

from rlhub.core.episode import Block
from rlhub.errors import CannotListError, FormatError

CHUNK_BYTES = 1 << 18
HEAD_BYTES = 1 << 16


class Source(ABC):
    """Files by relative name, with forward slashes. A source that is one file has the one name ``""``.

    rlhub makes one for a path or a URL, and hands it to a format's `detect` and `read`.

    Example:
        >>> from rlhub.plugin import Source
        >>> def detect(source: Source) -> bool:
        ...     return source.has("episodes.json") or source.head().startswith(b"MYFORMAT")
    """

    def __init__(self, name: str, *, is_folder: bool) -> None:
        self.name = name
        """The file's or folder's own name, without its location."""
        self.is_folder = is_folder
        self._heads: dict[str, bytes] = {}

    @abstractmethod
    def names(self) -> list[str]:
        """All files, sorted. Plain web servers cannot list, so prefer `has` where names are known."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the folder holds this file."""

    @abstractmethod
    def path(self, name: str = "") -> Path:
        """The whole file on disk, checked. Its name there may differ."""

    @abstractmethod
    def chunks(self, name: str = "") -> Generator[bytes, None, None]:
        """The file's bytes as they arrive. Closing the generator stops the transfer."""

    @abstractmethod
    def provenance(self) -> dict[str, Any]:
        """Where the files that were read came from."""

    def finish(self) -> None:  # noqa: B027 - a local source has nothing left to check
        """Read every file that was begun to its very end, and check it."""

    def listing(self) -> list[str]:
        """`names`, or none where the host cannot list."""
        try:
            return self.names()
        except CannotListError:
            return []

    def beside(self, name: str) -> Path | None:
        """A companion file in the same folder as a local file, such as its metadata."""
        return None

    def head(self, name: str = "") -> bytes:
        """The file's first 64 KiB, for telling formats apart. A folder itself has none."""
        if self.is_folder and not name:
            return b""
        if name not in self._heads:
            head = b""
            with closing(self.chunks(name)) as chunks:
                while len(head) < HEAD_BYTES and (chunk := next(chunks, b"")):
                    head += chunk
            self._heads[name] = head[:HEAD_BYTES]
        return self._heads[name]

    def label(self, name: str = "") -> str:
        """What an error calls this file."""
        return f"{self.name}/{name}" if name else self.name


def check_name(name: str) -> str:
    """Refuse a name, perhaps taken from a dataset's metadata, that would leave the source's folder."""
    parts = PurePosixPath(name).parts
    if name.startswith("/") or ".." in parts or "\\" in name or "\0" in name or name[1:2] == ":":
        raise FormatError(f"The dataset names a file outside its own folder: {name!r}.")
    return name


def is_web_page(head: bytes) -> bool:
    """Whether a file starts like the HTML that hosts send in place of data."""
    start = head[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return start.startswith(b"<") and any(tag in start for tag in (b"<!doctype html", b"<html", b"<body"))


def file_chunks(path: Path, size: int | None = None) -> Generator[bytes, None, None]:
    """A file's bytes, or only the first `size`."""
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHUNK_BYTES if size is None else min(CHUNK_BYTES, size - file.tell())):
            yield chunk


def _unless_private(error: OSError) -> None:
    """Passing over a folder that cannot be listed would leave its episodes out in silence."""
    name = Path(error.filename).name
    if not (isinstance(error, FileNotFoundError) or name.startswith(".") or name == "lost+found"):
        raise error


def list_files(folder: Path) -> list[str]:
    names = []
    for parent, folders, files in os.walk(folder, onerror=_unless_private):
        folders[:] = [name for name in folders if name not in (".git", ".cache", "__MACOSX")]
        prefix = Path(parent).relative_to(folder)
        names += [(prefix / name).as_posix() for name in files if not is_litter(name)]
    return sorted(names)


def is_litter(name: str) -> bool:
    """Whether this is one of the files that macOS and Windows leave beside data."""
    base = name.rpartition("/")[2]
    return base.startswith("._") or base in (".DS_Store", "Thumbs.db", "desktop.ini")


class LocalSource(Source):
    """A file or a folder on this machine."""

    def __init__(self, root: Path) -> None:
        super().__init__(root.name, is_folder=root.is_dir())
        self.root = root
        self._names: list[str] | None = None

    def names(self) -> list[str]:
        if self._names is None:
            self._names = list_files(self.root) if self.is_folder else [""]
        return self._names

    def has(self, name: str) -> bool:
        return self.is_folder and (self.root / check_name(name)).is_file()

    def path(self, name: str = "") -> Path:
        path = self.root / check_name(name)
        if not path.is_file():
            problem = "is a folder, where this format is one file" if path.is_dir() else "is missing"
            raise FormatError(f"{self.label(name)} {problem}. Check the path, and that the copy is complete.")
        return path

    def chunks(self, name: str = "") -> Generator[bytes, None, None]:
        return file_chunks(self.path(name))

    def beside(self, name: str) -> Path | None:
        path = self.root.parent / check_name(name)
        return path if path.is_file() else None

    def provenance(self) -> dict[str, Any]:
        return {"local": self.name, "size": sum(size for _, size, _ in self.stamp())}

    def stamp(self) -> list[tuple[str, int, int]]:
        """Each file's name, size and modification time: what tells an edited source from its old self."""
        paths = {name: self.root / name for name in self.names()}
        stats = {name: path.stat() for name, path in paths.items() if path.exists()}
        return [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]


class StoredSource(LocalSource):
    """The store of the id that an entry is derived from. It stands for the files that it was made of."""

    def __init__(self, root: Path, blocks: Callable[[], Iterator[Block]], manifest: Mapping[str, Any]) -> None:
        super().__init__(root)
        self.blocks, self.notes = blocks, manifest["notes"]
        self.is_verified: bool = manifest["provenance"]["verified"]
        self._files: dict[str, Any] = manifest["provenance"]["source"]

    def provenance(self) -> dict[str, Any]:
        return self._files


class TableSource(Source):
    """An Arrow table in memory. It has no files, and only the reader of tables takes it."""

    def __init__(self, name: str, table: Any, digest: str) -> None:
        super().__init__(name, is_folder=True)
        self.table, self.digest = table, digest

    def names(self) -> list[str]:
        return []

    def has(self, name: str) -> bool:
        return False

    def path(self, name: str = "") -> Path:
        raise FormatError(f"{self.name} is in memory, and has no files.")

    def chunks(self, name: str = "") -> Generator[bytes, None, None]:
        return file_chunks(self.path(name))

    def provenance(self) -> dict[str, Any]:
        return {"local": self.name, "size": self.table.nbytes}
