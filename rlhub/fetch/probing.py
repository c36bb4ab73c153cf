"""Whether an origin still answers, without fetching it."""

from pathlib import Path
from urllib.parse import quote

import requests

from rlhub.core.spec import Origin
from rlhub.errors import CannotListError, RlhubError
from rlhub.fetch.addresses import check_online, hub_address, is_in_bucket, mirrored
from rlhub.fetch.buckets import Bucket
from rlhub.fetch.http import timeout
from rlhub.fetch.remote import RemoteSource

UNKNOWN = "not probed: a web server cannot list a folder"


def probe(origin: Origin) -> str | None:
    """What is wrong with an origin, or None. Of a folder with known files, the first is asked for."""
    if origin.files:
        first = origin.files[0]
        return probe(Origin(origin.url + quote(first.url), size=first.size))
    location = mirrored(origin.url) or origin.url
    try:
        if isinstance(location, Path):
            return None if location.exists() else "not in the mirror"
        if origin.url.endswith("/"):
            RemoteSource(origin, Path()).names()
        elif is_in_bucket(location):
            Bucket(location).ask(location, lambda files: files.info(location))
        elif location == origin.url and (address := hub_address(location)):
            from rlhub.fetch.hub import HubRepository

            HubRepository(address).file("", origin, Path())
        else:
            return _http_problem(location, origin.size)
    except CannotListError:
        return UNKNOWN
    except RlhubError as error:
        return str(error)
    return None


def _http_problem(url: str, size: int | None) -> str | None:
    check_online(url)
    headers = {"Range": "bytes=0-0", "Accept-Encoding": "identity"}  # Some hosts refuse HEAD.
    try:
        with requests.get(url, headers=headers, stream=True, timeout=timeout()) as response:
            total = response.headers.get("Content-Range", response.headers.get("Content-Length", "")).rpartition("/")[2]
    except requests.RequestException as error:
        return f"the connection failed ({type(error).__name__})"
    if not response.ok:
        return f"HTTP {response.status_code}"
    return (
        f"{int(total):,} bytes, where the registry has {size:,}"
        if size and total.isdigit() and int(total) != size
        else None
    )
