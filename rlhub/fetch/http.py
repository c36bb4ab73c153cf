"""One HTTP request: its credentials, its errors, and the pauses before it is tried again."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import urllib3

from rlhub.core.progress import logger
from rlhub.core.threads import cancellable
from rlhub.errors import DownloadError, UnreachableError, UsageError
from rlhub.fetch.addresses import check_online
from rlhub.fetch.files import NotFoundError
from rlhub.fetch.replies import quoted, stated_reason, stated_wait

T = TypeVar("T")

PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 15.0)
"""Seconds to wait before each retry. The count starts again whenever new bytes have arrived."""
MOST_CONNECTIONS = 64
"""How many are kept open to one host."""
_FEW_RETRIES = 3
"""For a failure that time is unlikely to mend, or once the tries themselves have outlasted a short outage."""
_SHORT_OUTAGE = 60.0
_MOST_WINDOWS = 12
"""How often in a row a rate limit is waited out. Others at the same address may use up a whole window."""
_LONGEST_WAIT = 900.0

_answered: set[str] = set()
"""The hosts that this process has reached. If the name of one stops resolving, the network is out for a while."""
_told: dict[str, "Retries"] = {}
"""The waits that the user was told of and that still last, so that threads which wait together say so once."""


class TransientError(Exception):
    """A failure that a retry may get past."""

    def __init__(self, reason: str, *, wait: float | None = None, is_limit: bool = False, lasts: bool = False) -> None:
        super().__init__(reason)
        self.wait = wait
        """The seconds that the host asked for."""
        self.is_limit = is_limit
        """Whether the host works, and is only limiting the rate of requests."""
        self.lasts = lasts
        """Whether it is unlikely to pass, as with a bad certificate."""


class Retries:
    """The failures in a row at one address, and the pause after each."""

    def __init__(self, label: str) -> None:
        self._label = label
        self.reset()

    def reset(self) -> None:
        self._failures = self._windows = 0
        self._since = time.monotonic()

    def pause(self, error: TransientError) -> None:
        """Wait before the next try, or give up."""
        if error.wait is not None and error.wait > _LONGEST_WAIT:
            raise UnreachableError(f"{self._label}: {error}. It asks for a wait of {error.wait / 60:.0f} min") from None
        if error.is_limit and error.wait and self._windows < _MOST_WINDOWS:
            self._windows += 1
            self._wait(error.wait, error)
            self._since = time.monotonic()
            return
        is_hopeless = error.lasts or time.monotonic() - self._since > _SHORT_OUTAGE
        if self._windows >= _MOST_WINDOWS or self._failures >= len(PAUSES[:_FEW_RETRIES] if is_hopeless else PAUSES):
            tries = self._failures + self._windows + 1
            raise UnreachableError(f"{self._label}: {error}, after {tries} tries") from None
        self._failures += 1
        self._wait(max(PAUSES[self._failures - 1], error.wait or 0), error)

    def _wait(self, seconds: float, error: TransientError) -> None:
        host = urlsplit(self._label).netloc
        subject = f"{host} is limiting the rate of requests" if error.is_limit else f"{host} is failing"
        is_told = (error.is_limit or seconds > 2) and _told.setdefault(subject, self) is self
        try:
            if is_told:
                logger.warning(
                    "%s: %s. Waiting %.0f s. Ctrl-C stops, and a rerun goes on from here.", subject, error, seconds
                )
            while seconds > 0:  # In short naps, since Ctrl-C reaches only the main thread.
                with cancellable(lambda: None):
                    time.sleep(nap := min(seconds, 0.25))
                seconds -= nap
        finally:
            if is_told:
                del _told[subject]


def retrying(label: str, attempt: Callable[[], T]) -> T:
    retries = Retries(label)
    while True:
        try:
            return attempt()
        except TransientError as error:
            retries.pause(error)


def timeout() -> float:
    setting = os.environ.get("RLHUB_TIMEOUT") or "20"
    with suppress(ValueError):
        if float(setting) > 0:
            return float(setting)
    raise UsageError(f"RLHUB_TIMEOUT must be a positive number of seconds, not {setting!r}.")


class _OwnCredentials(requests.Session):
    """A session that never reads `.netrc`, whose entries requests puts in place of a token, also after a redirect."""

    def __init__(self, url: str) -> None:
        super().__init__()
        login = requests.utils.get_auth_from_url(url)
        self.auth = login if any(login) else lambda request: request

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        if self.should_strip_auth(response.request.url, prepared_request.url):  # type: ignore[no-untyped-call]
            prepared_request.headers.pop("Authorization", None)


@cache
def _connections(_process: int) -> requests.adapters.HTTPAdapter:
    """Open connections, which spare each of many small files its handshakes. A forked process needs its own."""
    return requests.adapters.HTTPAdapter(pool_maxsize=MOST_CONNECTIONS)


def request(
    url: str, headers: Mapping[str, str], *, method: str = "GET", netrc: bool = True, follows: bool = True
) -> requests.Response:
    """Send one request. The reply's body is still to be read."""
    check_online(url)
    session = requests.Session() if netrc and not urlsplit(url).username else _OwnCredentials(url)
    for scheme in ("http://", "https://"):
        session.mount(scheme, _connections(os.getpid()))
    with network_errors(url):
        response = session.request(
            method, url, headers=dict(headers), stream=True, timeout=timeout(), allow_redirects=follows
        )
    _answered.add(urlsplit(url).netloc)
    return response


class Repeater:
    """Sends GETs to where redirects led, with the credentials that went there.

    That spares the redirects, which the Hub counts against its rate limit, and the work of preparing a request.
    """

    def __init__(self, last: requests.PreparedRequest) -> None:
        self._request, self._url = last.copy(), str(last.url)
        self._request.method = "GET"
        self._settings: Any = requests.Session().merge_environment_settings(self._url, {}, True, None, None)
        self.has_worked = False

    def send(self, headers: Mapping[str, str]) -> requests.Response:
        check_online(self._url)
        request = self._request.copy()
        request.headers.update(headers)
        with network_errors(self._url):
            response = _connections(os.getpid()).send(request, timeout=timeout(), **self._settings)
        self.has_worked |= response.ok
        return response


@contextmanager
def network_errors(url: str) -> Iterator[None]:
    # Only the kind is passed on: these libraries' messages quote the URL, which may be signed.
    try:
        yield
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        raise TransientError(f"no answer for {timeout():g} s") from None
    except requests.exceptions.SSLError:
        raise TransientError("TLS failed; check the host's certificate, or REQUESTS_CA_BUNDLE", lasts=True) from None
    except requests.TooManyRedirects:
        raise TransientError("it redirects without end", lasts=True) from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        if isinstance(getattr(error.__context__, "reason", None), urllib3.exceptions.NameResolutionError):
            reason = "the host's name was not found; check the address, and your connection"
            raise TransientError(reason, lasts=urlsplit(url).netloc not in _answered) from None
        lasts = isinstance(error, ValueError)  # The URL is malformed.
        raise TransientError(f"the connection failed or broke ({type(error).__name__})", lasts=lasts) from None


def complaint(response: Any) -> str:
    """A failed reply's status, with the host's reason. The reply may be one that the Hub's client got."""
    body = b""
    with suppress(Exception):  # A reason is welcome, and no more than that.
        is_streamed = isinstance(response, requests.Response)
        body = next(response.iter_content(1 << 14), b"") if is_streamed else response.content[: 1 << 14]
    sent = [reply.request for reply in (*response.history, response)]
    secrets = [part for each in sent for part in re.split("[&=]", urlsplit(str(each.url)).query)]
    secrets += [each.headers.get("Authorization", "").rpartition(" ")[2] for each in sent]
    return f"HTTP {response.status_code}{quoted(stated_reason(response.headers, body), secrets)}"


def status_error(response: Any, label: str) -> Exception:
    status, said = response.status_code, complaint(response)
    if status in (408, 429) or (status >= 500 and status != 501):
        # The Hub states its limits in every reply, so only a 429 says that one was met.
        headers = response.headers if status == 429 else {"Retry-After": response.headers.get("Retry-After", "0")}
        return TransientError(said, wait=stated_wait(headers), is_limit=status == 429)
    return (NotFoundError if status in (404, 410) else DownloadError)(f"{label}: {said}")
