"""The Hugging Face Hub. Its client gives the endpoint, the token, the commit and each file's digest."""

import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from rlhub.core.spec import Origin
from rlhub.errors import DownloadError
from rlhub.fetch.addresses import HubAddress, check_online, shown
from rlhub.fetch.http import HttpFile, TransientError, pause_or_give_up, status_error, timeout

T = TypeVar("T")


def endpoint() -> str | None:
    """The Hub's address as the environment has it now. The client reads it only once, when it is imported."""
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


class HubRepository:
    """A dataset repository. The first answer pins its commit, so all files come from one snapshot."""

    def __init__(self, address: HubAddress, commit: str | None = None) -> None:
        self._address = address
        self._endpoint = endpoint()
        self.commit = commit

    def _url(self, name: str) -> str:
        return hf_hub_url(
            self._address.repo,
            self._address.path + name,
            repo_type="dataset",
            revision=self.commit or self._address.revision,
            endpoint=self._endpoint,
        )

    def file(self, name: str, origin: Origin, folder: Path) -> HttpFile:
        url = self._url(name)
        metadata = ask(url, lambda: get_hf_file_metadata(url, timeout=timeout(), endpoint=self._endpoint))
        self.commit = self.commit or metadata.commit_hash
        # The tag of a large file is its SHA-256. That of a small one is a git hash.
        tag = metadata.etag if re.fullmatch("[0-9a-f]{64}", metadata.etag or "") else None
        pinned = Origin(origin.url, size=origin.size, sha256=origin.sha256 or tag)
        return HttpFile(pinned, self._url(name), folder, build_hf_headers(library_name="rlhub"))

    def names(self) -> list[str]:
        api, address = HfApi(endpoint=self._endpoint), self._address

        def listing() -> list[str]:
            self.commit = self.commit or api.dataset_info(address.repo, revision=address.revision).sha
            folder = address.path.rstrip("/") or None
            tree = api.list_repo_tree(address.repo, folder, recursive=True, revision=self.commit, repo_type="dataset")
            return [entry.path.removeprefix(address.path) for entry in tree if isinstance(entry, RepoFile)]

        return sorted(ask(self._url(""), listing))


def ask(url: str, question: Callable[[], T]) -> T:
    """Put a question to the Hub's client, with retries, and errors that hold no secret."""
    check_online(url)
    for failures in itertools.count():
        try:
            return question()
        except Exception as error:  # The client's HTTP library, and so its errors, vary with its version.
            response = getattr(error, "response", None)
            if response is None:
                failure: Exception = TransientError(f"the connection failed ({type(error).__name__})")
            elif response.status_code in (401, 403):
                failure = DownloadError(
                    f"{shown(url)}: HTTP {response.status_code}. The repository does not exist, or is "
                    "private, gated or not yours to write to: run `hf auth login`, or set HF_TOKEN"
                )
            else:
                failure = status_error(response.status_code, response.headers, shown(url))
            if not isinstance(failure, TransientError):
                raise failure from None
            pause_or_give_up(failure, failures, shown(url))
    raise AssertionError("unreachable")
