"""`stream=True`: a request's tables in the cache, opened with the frames on their host."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from rlhub.core.home import home
from rlhub.dataset.dataset import Dataset
from rlhub.dataset.view import whole_store
from rlhub.errors import UsageError
from rlhub.fetch.addresses import as_folder, shown
from rlhub.loading import registry
from rlhub.loading.convert import fill
from rlhub.loading.parts import check_store_options, part_of
from rlhub.loading.request import Request
from rlhub.loading.streamable import STREAMABLE, refusal
from rlhub.store import cache, staging
from rlhub.store.manifest import digest_of, read_manifest
from rlhub.streaming import folders
from rlhub.streaming.quota import cache_limit
from rlhub.streaming.record import Record
from rlhub.streaming.remote_bytes import outage_seconds
from rlhub.streaming.store import StreamedStore


def load_stream(request: Request, *, refresh: bool) -> Dataset:
    request = _checked(request)
    if refresh or (path := _pinned(request)) is None:
        with cache.lock(request.source_key):
            path = (None if refresh else _pinned(request)) or _pin(request, refresh=refresh)
    record, urls = Record.read(path), [as_folder(origin.url) for origin in request.origins]
    dataset = _opened(path, next((url for url in urls if shown(url) == record.url), record.url))
    if not record.is_store:
        return dataset
    check_store_options(request)
    return part_of(dataset, request.options)


def find_stream(digest: str) -> Dataset | None:
    """The stream with this content, if its tables are in the cache."""
    found = (entry.path for entry in folders.entries() if entry.manifest and entry.manifest["digest"] == digest)
    return next((_opened(path, Record.read(path).url) for path in found), None)


def _opened(path: Path, url: str) -> Dataset:
    return Dataset(whole_store(StreamedStore(path, url)))


def _checked(request: Request) -> Request:
    if not hasattr(os, "pread"):
        raise UsageError("stream=True needs Linux or macOS. On Windows, use WSL, or leave it out to download the data.")
    cache_limit(), outage_seconds()  # A bad setting is refused now, and not in the middle of a run.
    if (named := request.spec.format if request.spec else request.options.get("format")) not in (None, *STREAMABLE):
        raise refusal(request, f"is in the format {named}")
    if request.options.get("images") == "compressed":
        raise UsageError(
            'A stream keeps frames as its host has them, so images="compressed" cannot apply. Leave it out.'
        )
    return replace(request, options={name: value for name, value in request.options.items() if name != "images"})


def _tables(request: Request, *, is_store: bool) -> Path:
    """A store's tables serve every request for it, since its options only make views."""
    return folders.root() / request.source_key / f"tables-{'store' if is_store else digest_of(request.options)[:16]}"


def _pinned(request: Request) -> Path | None:
    """The newest tables, unless an older converter made them."""
    if builds := cache.builds_in(_tables(request, is_store=True)):
        return builds[0]
    for path in cache.builds_in(_tables(request, is_store=False))[:1]:
        converter = read_manifest(path)["provenance"]["converter"]
        if registry.find_format(converter["name"]).version <= converter["version"]:
            return path
    return None


def _pin(request: Request, *, refresh: bool) -> Path:
    if refresh:
        shutil.rmtree(request.downloads, ignore_errors=True)
    with staging.staging_folder(home() / "staging") as folder:
        manifest, record = fill(folder, request), Record.read(folder)
        target = _tables(request, is_store=record.is_store) / digest_of([manifest["checksum"], vars(record)])[:12]
        staging.publish(folder, target, replace=refresh)
    shutil.rmtree(request.downloads, ignore_errors=True)
    if refresh:  # The remedy for bytes that were damaged on their way.
        folders.drop_frames(folders.frames_of(target))
    return target
