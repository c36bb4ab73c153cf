"""Where a URL is really read from, and how it is shown."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from rlhub.core.source import check_name
from rlhub.errors import OfflineError, UsageError

_HUB_URL = re.compile(r"https://huggingface\.co/datasets/([^/]+/[^/]+)/resolve/([^/]+)/([^?]*)(\?.*)?")
_HUB_SHORT = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/([^@]*))?(?:@(.+))?")
_FILE_SUFFIX = re.compile(r"\.(?!zarr$)[A-Za-z][A-Za-z0-9]*$")


@dataclass(frozen=True)
class HubAddress:
    repo: str
    revision: str
    path: str


def hub_address(url: str) -> HubAddress | None:
    match = _HUB_URL.fullmatch(url)
    return HubAddress(match[1], unquote(match[2]), unquote(match[3])) if match else None


def full_url(name: str, revision: str | None) -> str:
    """A URL as it is, or the Hub's URL for `hf://owner/name[@revision][/path]`."""
    if not name.startswith("hf://"):
        if revision is not None:
            raise UsageError("revision= applies to ids and to hf:// sources. Leave it out for a plain URL.")
        return name
    match = _HUB_SHORT.fullmatch(name)
    if match is None:
        raise UsageError(f"{name!r} is not a Hub address. Write hf://owner/name[@revision][/path].")
    path = (match[3] or "").strip("/")
    if path and not _FILE_SUFFIX.search(path):
        path += "/"
    pinned = quote(revision or match[2] or match[4] or "main", safe="")
    return f"https://huggingface.co/datasets/{match[1]}/resolve/{pinned}/{quote(path)}"


def own_name(url: str) -> str:
    """The name of the file or folder that a URL ends in."""
    hub = hub_address(url)
    path = f"{hub.repo}/{hub.path}" if hub else unquote(urlsplit(url).path)
    return path.rstrip("/").rpartition("/")[2] or shown(url)


def shown(url: str) -> str:
    """A URL without the parts that may hold a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def is_in_bucket(url: str) -> bool:
    return url.startswith(("s3://", "gs://"))


def as_folder(url: str) -> str:
    return url.removesuffix("/") + "/"


def url_in(folder: str, name: str) -> str:
    """The URL of a file in the folder at a URL."""
    return folder + (check_name(name) if is_in_bucket(folder) else quote(check_name(name)))


def _relative(url: str) -> str:
    parts = urlsplit(url)
    return quote(url.partition("://")[2]) if is_in_bucket(url) else parts.netloc.rpartition("@")[2] + parts.path


def place_in(mirror: Path, url: str) -> Path:
    """Where a mirror that is a folder keeps a URL."""
    return mirror / check_name(unquote(_relative(url)))


def mirrored(url: str) -> str | Path | None:
    """Where `RLHUB_MIRROR` keeps this URL, if it is set."""
    mirror, parts = os.environ.get("RLHUB_MIRROR"), urlsplit(url)
    if not mirror or parts.hostname in ("localhost", "127.0.0.1", "::1"):
        return None
    if mirror.startswith(("http://", "https://")):
        return f"{mirror.rstrip('/')}/{_relative(url)}"
    if mirror.startswith("file://"):
        from urllib.request import url2pathname

        mirror = url2pathname(urlsplit(mirror).path)
    return place_in(Path(mirror).expanduser(), url)


def is_offline() -> bool:
    return os.environ.get("RLHUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")


def check_online(url: str) -> None:
    if is_offline():
        raise OfflineError(f"{shown(url)}: not requested, because RLHUB_OFFLINE is set")
