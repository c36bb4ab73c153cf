"""A loopback server of byte ranges that answers late, as a distant host does. It runs in a process of its own."""

import asyncio
import contextlib
import functools
import http.client
import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

DELAY = 0.03
_COUNTS = "/counts"
_RANGE = re.compile(r"(?im)^range: bytes=(\d+)-(\d*)")


def _head(status: str, length: int, *headers: str) -> bytes:
    return "\r\n".join([f"HTTP/1.1 {status}", f"Content-Length: {length}", *headers, "", ""]).encode()


@functools.cache
def _opened(target: str) -> tuple[int, int, str] | None:
    """A file's descriptor, size and ETag."""
    if not (path := Path(sys.argv[1], unquote(target).lstrip("/"))).is_file():
        return None
    status = path.stat()
    return os.open(path, os.O_RDONLY), status.st_size, f'ETag: "{status.st_size}-{status.st_mtime_ns}"'


def _reply(target: str, request: str) -> tuple[bytes, bytes]:
    if (file := _opened(target)) is None:
        return _head("404 Not Found", 0), b""
    descriptor, size, tag = file
    if not (asked := _RANGE.search(request)):
        return _head("200 OK", size, tag), os.pread(descriptor, size, 0)
    start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
    head = _head("206 Partial Content", stop - start, tag, f"Content-Range: bytes {start}-{stop - 1}/{size}")
    return head, os.pread(descriptor, stop - start, start)


class _Connection(asyncio.Protocol):
    """It does little, since the time that it takes is taken from the client's decoders."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts, self._received = counts, b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        *requests, self._received = (self._received + data).split(b"\r\n\r\n")
        for request in requests:
            asyncio.get_running_loop().call_later(DELAY, self._answer, request.decode())

    def _answer(self, request: str) -> None:
        method, target, _ = request.split(" ", 2)
        if target == _COUNTS:
            body = json.dumps(self._counts).encode()
            self._transport.write(_head("200 OK", len(body)) + body)
        elif not self._transport.is_closing():
            head, body = _reply(target, request)
            body = b"" if method == "HEAD" else body
            self._counts.update(requests=1, bytes=len(body))
            self._transport.write(head + body)


async def _serve() -> None:
    connection = functools.partial(_Connection, Counter[str]())
    server = await asyncio.get_running_loop().create_server(connection, "127.0.0.1", 0, backlog=256)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


@contextlib.contextmanager
def slow_host(folder: Path) -> Iterator[str]:
    """The address at which a folder is served."""
    with subprocess.Popen([sys.executable, "-P", __file__, folder], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.terminate()


def counts_of(host: str) -> Counter[str]:
    """The `requests` that it has answered so far, and their `bytes`."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(host).netloc)) as connection:
        connection.request("GET", _COUNTS)
        return Counter(json.load(connection.getresponse()))


if __name__ == "__main__":
    asyncio.run(_serve())
