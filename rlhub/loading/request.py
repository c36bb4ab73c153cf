"""What a user asked to load: which source, with which options, and so which place in the cache."""

import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlhub.core.blame import refusal
from rlhub.core.home import home
from rlhub.core.progress import logger
from rlhub.core.source import LocalSource, TableSource
from rlhub.core.spec import DatasetSpec, Origin
from rlhub.errors import (
    AccessError,
    ArgumentTypeError,
    DataWarning,
    LockError,
    UnknownDatasetError,
    UsageError,
    check_flag,
    check_path,
    check_text,
)
from rlhub.fetch.addresses import full_url, hub_address, mirrored, own_name, shown
from rlhub.loading import registry
from rlhub.loading.data_frames import DataFrame, as_source, is_data_frame, with_text_names
from rlhub.loading.lockfile import Pin, read_lock
from rlhub.loading.options import LIMITS
from rlhub.store import cache, staging
from rlhub.store.manifest import digest_of, is_store


@dataclass(frozen=True, kw_only=True)
class Request:
    """A source and its options. Exactly one of `spec`, `url`, `path` and `table` is set."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    spec: DatasetSpec | None = None
    url: str | None = None
    path: Path | None = None
    table: TableSource | None = None
    pin: Pin | None = None
    mirror_to: Path | None = None
    """A folder that also gets the source's files."""
    stream: bool = False

    @property
    def is_store(self) -> bool:
        return self.path is not None and is_store(self.path)

    @property
    def origins(self) -> tuple[Origin, ...]:
        origins = (Origin(self.url),) if self.url else self.spec.origins if self.spec else ()
        return self.pin.applied_to(origins) if self.pin else origins

    @property
    def portable_id(self) -> str:
        """What names this source on another machine."""
        if self.spec is None and self.url is None:
            local = self.path or self.name
            raise UsageError(f"{local} is local, and a lock file holds ids and URLs. Compare ds.digest instead.")
        return f"{self.spec.family}:{self.spec.id}" if self.spec else shown(self.url or "")

    @property
    def identity(self) -> list[Any]:
        if self.spec:
            return [self.spec.family, self.spec.id, self.spec.revision, dict(self.spec.options)]
        return [self.table.digest if self.table else self.url or str(self.path)]

    @property
    def source_key(self) -> str:
        """Names the lock and the downloads, which all requests for one source share."""
        if self.stream:  # A mirror has versions of its own.
            return cache.folder_name(self.name, [self.identity, [str(mirrored(o.url)) for o in self.origins]])
        return cache.folder_name(self.name, self.identity)

    @property
    def downloads(self) -> Path:
        return home() / "downloads" / self.source_key

    @property
    def folder(self) -> Path:
        """Holds this request's builds: one for each converter version and state of a local source."""
        return home() / "datasets" / cache.folder_name(self.name, [self.identity, self.options])

    @property
    def pinned_folder(self) -> Path:
        """Holds the locked data where `folder` has other data, so that neither supersedes the other."""
        return self.folder.with_name(cache.folder_name(self.name, self.pin.digest)) if self.pin else self.folder

    def stamp(self) -> str | None:
        try:
            return digest_of(LocalSource(self.path).stamp())[:16] if self.path else None
        except OSError as error:
            raise refusal(self.path, error) or AccessError(f"Cannot read {self.path}: {error}.") from error

    def unlimited(self) -> "Request":
        return replace(self, options={name: v for name, v in self.options.items() if name not in LIMITS})


def resolve(
    source: str | os.PathLike[str] | DataFrame,
    options: dict[str, Any],
    revision: str | None = None,
    lock: str | os.PathLike[str] | None = None,
    stream: bool = False,
) -> Request:
    revision = None if revision is None else check_text("revision", revision) or None
    request = (_of_data_frame if is_data_frame(source) else _resolve)(source, options, revision)
    if check_flag("stream", stream) and not (request.spec or request.url):
        message = f"stream=True has no effect on {request.name}, which is on this machine."
        warnings.warn(message, DataWarning, stacklevel=3)
    elif stream and lock is not None:
        raise UsageError("lock= checks every byte, which a stream does not fetch. Pin a stream with revision=.")
    elif stream:
        request = replace(request, stream=True)
    if lock is None:
        return request
    pins = [pin for pin in read_lock(check_path("lock", lock)) if pin.id == request.portable_id]
    pin = next((pin for pin in pins if pin.options == request.options), None)
    if pin is None:
        others = f" It has it with the options {' and '.join(str(pin.options) for pin in pins)}." if pins else ""
        raise LockError(
            f"{lock} has no entry for {request.name}{' with these options' * bool(pins)}.{others} "
            "Add one with `rlhub lock`."
        )
    if request.spec and revision not in (None, pin.revision):
        raise LockError(f"{lock} has {request.name} at revision {pin.revision}, not {revision}. Leave revision= out.")
    return pinned(request, pin)


def pinned(request: Request, pin: Pin) -> Request:
    spec = request.spec and pin.revision and request.spec.at(pin.revision)
    return replace(request, spec=spec or request.spec, pin=pin)


def _check_reachable(path: Path) -> None:
    """A file behind a closed folder looks as if it did not exist."""
    closed = next((p for p in path.parents if p.name and os.path.isdir(p) and not os.access(p, os.X_OK)), None)
    if closed:
        raise AccessError(f"Cannot read {path}: there is no permission to enter {closed}. Ask for it.")


def _of_data_frame(frame: Any, options: dict[str, Any], revision: str | None) -> Request:
    given = {"revision": revision, "split": options.get("split"), "format": options.get("format", "table") != "table"}
    for name in filter(given.get, given):
        raise UsageError(f"{name}= does not apply to a table in memory. Leave it out.")
    source = as_source(frame)
    mapped = {"map": with_text_names(options["map"])} if "map" in options else {}
    return Request(name=source.name, options=options | mapped, table=source)


def _resolve(source: Any, options: dict[str, Any], revision: str | None) -> Request:
    """Tell an id from a URL and a path. A listed id wins over a file of that name, unless given as a Path."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ArgumentTypeError(
            f"A dataset is an id, a path, a URL or a DataFrame, not {source!r:.200}. For arrays use from_arrays."
        )
    if isinstance(source, str) and source.startswith(("http://", "https://", "hf://", "s3://", "gs://")):
        url = full_url(source, revision)
        hub = hub_address(url)
        name = f"{hub.repo}/{hub.path}".rstrip("/") if hub else own_name(url)
        return Request(name=name, options=options, url=url)

    path = check_path("source", source)
    spec = registry.listed_spec(source) if isinstance(source, str) else None
    if spec is not None and os.path.exists(path):
        logger.warning("%s is read as the id of that name. For the path of that name, write ./%s.", source, source)
    if spec is None and path.name and not os.path.exists(path):
        staging.restore(path)
    if spec is None and os.path.exists(path):
        if revision is not None:
            raise UsageError("revision= applies to ids and to hf:// sources. Leave it out for a local path.")
        return Request(name=path.resolve().name, options=options, path=path.resolve())
    if spec is None:
        _check_reachable(path)
    is_under_a_folder = len(path.parts) > 1 and os.path.isdir(path.parts[0])
    if not isinstance(source, str) or (spec is None and is_under_a_folder):
        raise UnknownDatasetError(f"{path} does not exist. Check the path; for an id, write a str such as family:id.")
    spec = spec or registry.find_spec(source)
    if options.get("format", spec.format) != spec.format:
        raise UsageError(f"{spec.id} is in the format {spec.format}. Leave format= out for an id.")
    options = {name: value for name, value in options.items() if name != "format"}
    return Request(name=spec.id, options=options, spec=spec.at(revision) if revision else spec)
