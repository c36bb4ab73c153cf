"""A repository on the Hugging Face Hub: one commit, and one listing with every file's size and digest.

The Hub's client gives the address and the token. The requests are rlhub's own, since the client's listing has no
timeout, and waits for a rate limit only in newer versions, where Ctrl-C cannot reach a thread that waits.
"""

import hashlib
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import requests
from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

from rlhub.core.source import file_chunks
from rlhub.errors import DownloadError
from rlhub.fetch.addresses import HubAddress, check_online, shown
from rlhub.fetch.files import HubOfflineError, NotFoundError
from rlhub.fetch.http import TransientError, complaint, network_errors, request, retrying, status_error

_SIGN_IN = "run `hf auth login`, or set HF_TOKEN"
_MOST_FOLDERS = 16
"""How many folders a sample lists one by one, before it lists everything."""


def endpoint() -> str:
    """The Hub's address as the environment has it now. The client reads it only once, when it is imported."""
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or constants.ENDPOINT


def check_hub_online(url: str) -> None:
    check_online(url)
    if constants.HF_HUB_OFFLINE:
        raise HubOfflineError(f"{shown(url)}: not requested, because HF_HUB_OFFLINE is set")


def hub_request(url: str, headers: dict[str, str], method: str = "GET", *, follows: bool = True) -> requests.Response:
    check_hub_online(url)
    # The client's own headers would cost a request for its telemetry.
    signed = {"Authorization": f"Bearer {token}"} if (token := get_token_to_send(None)) else {}
    return request(url, {"User-Agent": "rlhub", **signed, **headers}, method=method, netrc=False, follows=follows)


def hub_error(response: Any, label: str, repo: str) -> Exception:
    """The error for a failed reply, with the Hub's reason and what to do about it."""
    status, code = response.status_code, response.headers.get("X-Error-Code")
    is_signed_in = any("Authorization" in reply.request.headers for reply in (*response.history, response))
    page = shown(f"{endpoint()}/datasets/{repo}")
    if code == "GatedRepo":
        then = "with the account of your token" if is_signed_in else f"and then {_SIGN_IN}"
        advice = f"The repository is gated. Ask for access at {page}, {then}"
    elif code == "RevisionNotFound":
        advice = f"The repository has no such branch, tag or commit. {page} lists them"
    elif code == "RepoNotFound" or (status == 401 and not is_signed_in):
        advice = f"The repository does not exist, or is private. Check its name; for a private one {_SIGN_IN}"
    elif status == 401:
        advice = f"The Hub does not take your token. With a valid one, {_SIGN_IN}"
    elif status == 403 and is_signed_in and code is None:
        advice = f"If your token lacks this right to {repo}, take one that has it: {_SIGN_IN}"
    else:
        error = status_error(response, label)
        if isinstance(error, TransientError) and error.is_limit and not is_signed_in:
            error.args = (f"{error}; the limit is higher after `hf auth login`",)
        return error
    return DownloadError(f"{label}: {complaint(response)}. {advice}")


@dataclass(frozen=True, slots=True)
class Listed:
    """A file in a listing. One in large-file storage has a SHA-256 digest, and any other has git's hash."""

    size: int
    sha256: str | None
    git_hash: str | None

    @staticmethod
    def of(entry: dict[str, Any], commit: str) -> "Listed":
        large = entry.get("lfs")
        digest = str((large or entry).get("oid"))
        # The Hub hides digests from those without access, and a server that imitates it may put any id there.
        known = (
            digest if re.fullmatch("[0-9a-f]{64}" if large else "[0-9a-f]{40}", digest) and digest != commit else None
        )
        return Listed(int(large["size"]), known, None) if large else Listed(int(entry["size"]), None, known)

    def matches(self, content: Path | bytes) -> bool:
        """Whether a file on disk, or its bytes, have this digest."""
        if (len(content) if isinstance(content, bytes) else content.stat().st_size) != self.size:
            return False
        digest = hashlib.sha256() if self.sha256 else hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)
        for chunk in [content] if isinstance(content, bytes) else file_chunks(content):
            digest.update(chunk)
        return digest.hexdigest() == (self.sha256 or self.git_hash)


class HubRepository:
    """A dataset repository, or a folder or a file in it. All answers are about one commit."""

    def __init__(self, address: HubAddress, commit: str | None = None, *, is_sample: bool = False) -> None:
        self.address = address
        self._commit = commit
        self._endpoint = endpoint()
        self._api = f"{self._endpoint}/api/datasets/{address.repo}"
        self._is_folder = address.path.endswith("/") or not address.path
        self._is_sample = is_sample
        self._asking = threading.RLock()
        self._files: dict[str, Listed] = {}
        self._listed_folders: set[str] = set()
        self._is_listed = False

    @property
    def commit(self) -> str:
        with self._asking:
            if self._commit is None:
                # Without expand, the answer would list every file.
                url = f"{self._api}/revision/{quote(self.address.revision, safe='')}?expand=sha"
                self._commit, _ = self._ask(url, lambda content: str(content["sha"]))
            return self._commit

    def url(self, name: str, revision: str | None = None) -> str:
        path = quote(self.address.path + name)
        return f"{self._endpoint}/datasets/{self.address.repo}/resolve/{quote(revision or self.commit, safe='')}/{path}"

    def files(self) -> dict[str, Listed]:
        """All files of the folder, by their names in it."""
        with self._asking:
            if not self._is_listed:
                self._files.update(self._tree(self.address.path, recursive=True))
                self._is_listed = True
        return {path.removeprefix(self.address.path): listed for path, listed in self._files.items()}

    def file(self, name: str) -> Listed:
        path = self.address.path + name
        folder = path.rpartition("/")[0]
        with self._asking:
            if not (self._is_listed or folder in self._listed_folders):
                # A few files are not worth the hundreds of pages that a whole listing can have.
                if not self._is_folder or (self._is_sample and len(self._listed_folders) < _MOST_FOLDERS):
                    self._files.update(self._tree(folder, recursive=False))
                    self._listed_folders.add(folder)
                else:
                    self.files()
        if path not in self._files:
            raise NotFoundError(f"{shown(self.url(name, self.address.revision))}: the repository has no such file")
        return self._files[path]

    def _tree(self, folder: str, *, recursive: bool) -> Iterator[tuple[str, Listed]]:
        def files(entries: Any) -> list[tuple[str, Listed]]:
            return [(entry["path"], Listed.of(entry, self.commit)) for entry in entries if entry["type"] == "file"]

        place = f"{self._api}/tree/{self.commit}/{quote(folder.rstrip('/'), safe='')}".rstrip("/")
        first = f"{place}?recursive={str(recursive).lower()}"
        url: str | None = first
        while url:
            try:
                page, url = self._ask(url, files)
            except NotFoundError:
                if url != first:
                    raise DownloadError(f"{shown(place)}: its listing broke off") from None
                return
            yield from page

    def _ask(self, url: str, read: Any) -> tuple[Any, str | None]:
        """What `read` makes of a page of JSON, and the address of the next page."""
        label = shown(f"{self._endpoint}/datasets/{self.address.repo}")

        def attempt() -> tuple[Any, str | None]:
            with hub_request(url, {}) as response:
                if not response.ok:
                    raise hub_error(response, label, self.address.repo)
                with network_errors(url):
                    response.content  # noqa: B018 - reads the body
            try:
                content = read(response.json())
            except (ValueError, LookupError, TypeError, AttributeError):
                raise TransientError("its answer is not the Hub's; check HF_ENDPOINT and proxies", lasts=True) from None
            following = response.links.get("next", {}).get("url")
            # A proxy passes on the Hub's own links, and no host but the endpoint may be asked.
            return content, following and urlsplit(url)._replace(query=urlsplit(following).query).geturl()

        return retrying(label, attempt)
