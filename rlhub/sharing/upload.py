"""A folder's way to the Hub, in commits of the size that the Hub advises. No commit shows a part as the whole."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from rlhub.core.progress import progress_bar
from rlhub.core.source import list_files
from rlhub.errors import DownloadError, UsageError
from rlhub.fetch.addresses import HubAddress, shown
from rlhub.fetch.http import Retries, TransientError, retrying
from rlhub.fetch.hub import HubRepository, Listed, endpoint
from rlhub.fetch.hub_client import calling_the_client
from rlhub.store.manifest import MANIFEST
from rlhub.store.statistics import STATISTICS
from rlhub.store.tables import EXCHANGE_VERSION, TABLES

FILES_A_COMMIT = 100
_ROOT = "zarr.json"
_STORE_ROOTS = (MANIFEST, "meta.json")
_OWN = (*TABLES, "blobs", _ROOT, *_STORE_ROOTS, STATISTICS)
"""The folders and files that either form has at its top."""
_UNFINISHED = json.dumps(
    {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {"rlhub": {"version": EXCHANGE_VERSION, "unfinished": True}},
        "unfinished_push": {"must_understand": True},  # Any other reader of zarr must then refuse it too.
    }
).encode()
"""Stands in for the root's metadata from the first of several commits until the last."""

Change = tuple[str, Path | bytes | None]
"""A file's name with its new content, or with None to delete it."""


class Upload:
    """Makes a repository hold a folder. Each try starts from what the repository has, so none repeats any work."""

    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._api = HfApi(endpoint=endpoint(), library_name="rlhub")
        self._label = shown(f"{endpoint()}/datasets/{repo}")

    def _head(self) -> HubRepository:
        return HubRepository(HubAddress(self._repo, "main", ""))

    def prepare(self, *, private: bool, overwrite: bool) -> None:
        """Create the repository, or check that the one which exists may be written to."""
        retrying(self._label, lambda: self._call(self._api.create_repo, private=private, exist_ok=True))
        if private and not retrying(self._label, lambda: self._call(self._api.repo_info)).private:
            raise UsageError(
                f"{self._repo} exists and is public. Make it private on the Hub first, or choose another name."
            )
        present = self._head().files()
        has_a_form = bool(present.keys() & {f"episodes/final_known/{_ROOT}", "episodes/final_known.memmap"})
        is_ours = has_a_form or _has(present, (_ROOT, _UNFINISHED))
        if not (overwrite or is_ours) and present.keys() - {".gitattributes", "README.md"}:
            raise UsageError(f"{self._repo} holds other data. Choose another name, or pass overwrite=True.")

    def send(self, folder: Path, message: str) -> str:
        """Upload, and return the commit that has it all."""
        retries, fewest = Retries(self._label), math.inf
        try:
            while True:
                head = self._head()
                if len(plan := _plan(folder, head.files())) < fewest:
                    fewest = len(plan)
                    retries.reset()
                try:
                    return self._commit(plan, head.commit, message)
                except TransientError as error:
                    retries.pause(error)  # A commit that timed out may have been made, so the next try looks afresh.
        except DownloadError as error:
            raise type(error)(f"{error}. The push is not finished. Once that is mended, run it again.") from None

    def _commit(self, plan: list[list[Change]], parent: str, message: str) -> str:
        commits = [[_operation(*change) for change in changes] for changes in plan]
        # All the data goes up first, so that the dataset which is there stays whole for as long as can be.
        # Not so the metadata: the client would find it unchanged now, and leave it out after its deletion.
        with progress_bar("Uploading", sum(map(len, commits)), "file") as bar:
            for operations in commits:
                added = (operation for operation in operations if isinstance(operation, CommitOperationAdd))
                data = [operation for operation in added if not _is_metadata(operation.path_in_repo)]
                self._call(self._api.preupload_lfs_files, data, free_memory=False)
                bar.update(len(operations))
        for number, operations in enumerate(commits, 1):
            title = message if number == len(commits) else f"{message} (unfinished: {number} of {len(commits)})"
            # With its parent named, the Hub refuses a commit that would mix this push with another.
            parent = self._call(self._api.create_commit, operations, commit_message=title, parent_commit=parent).oid
        return parent

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call the client, and wait out rate limits: a request that met one has changed nothing."""
        retries = Retries(self._label)
        while True:
            try:
                with calling_the_client(self._repo):
                    return method(self._repo, *arguments, repo_type="dataset", **options)
            except TransientError as error:
                if not error.is_limit:
                    raise
                retries.pause(error)


def _has(present: dict[str, Listed], change: tuple[str, Path | bytes]) -> bool:
    name, content = change
    return name in present and present[name].matches(content)


def _plan(folder: Path, present: dict[str, Listed]) -> list[list[Change]]:
    """The commits that add what the repository lacks, and delete what it has left from another dataset."""
    names = list_files(folder)
    stale = sorted(name for name in present.keys() - names if name.partition("/")[0] in _OWN)
    fresh = [name for name in names if not _has(present, (name, folder / name))]
    if len(stale) + len(fresh) <= FILES_A_COMMIT:
        return _in_commits([*((name, None) for name in stale), *((name, folder / name) for name in fresh)])
    # Zarr reads a missing chunk as zeros, so arrays lose their metadata before any chunk changes, and get it last.
    # So does a store, which tensordict opens by its meta.json.
    chunks = [name for name in fresh if not _is_metadata(name) and name != "README.md"]
    stale = [name for name in stale if name != _ROOT]
    withdrawn = [name for name in _STORE_ROOTS if name in present]
    withdrawn += [name for name in present if name.partition("/")[0] in TABLES and name.endswith(f"/{_ROOT}")]
    deleted = dict.fromkeys([*withdrawn, *stale] if chunks or stale else [])
    changed = {*fresh, *deleted}
    last = [*(name for name in names if name.endswith(f"/{_ROOT}") and name in changed), "README.md"]
    last += [_ROOT, *_STORE_ROOTS] if MANIFEST in names else [_ROOT]
    opening: list[Change] = [] if _has(present, (_ROOT, _UNFINISHED)) else [(_ROOT, _UNFINISHED)]
    opening += [*((name, None) for name in deleted), *((name, folder / name) for name in chunks)]
    return _in_commits(opening) + _in_commits([(name, folder / name if name in names else None) for name in last])


def _is_metadata(name: str) -> bool:
    return name.endswith(_ROOT) or name in _STORE_ROOTS


def _in_commits(changes: list[Change]) -> list[list[Change]]:
    return [changes[start : start + FILES_A_COMMIT] for start in range(0, len(changes), FILES_A_COMMIT)]


def _operation(name: str, content: Path | bytes | None) -> Any:
    return CommitOperationDelete(name, is_folder=False) if content is None else CommitOperationAdd(name, content)
