"""A loopback server of byte ranges that answers late, as a distant host does. It runs in a process of its own."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import requests

DELAY = 0.03
_COUNTS = "/counts"


def _reply(status: str, body: bytes = b"", *headers: str) -> tuple[bytes, bytes]:
    return "\r\n".join([f"HTTP/1.1 {status}", f"Content-Length: {len(body)}", *headers, "", ""]).encode(), body


def _file_reply(path: Path, request: str) -> tuple[bytes, bytes]:
    if not path.is_file():
        return _reply("404 Not Found")
    status = path.stat()
    size, tag = status.st_size, f'ETag: "{status.st_size}-{status.st_mtime_ns}"'
    if not (asked := re.search(r"(?im)^range: bytes=(\d+)-(\d*)", request)):
        return _reply("200 OK", path.read_bytes(), tag)
    start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        body = file.read(stop - start)
    return _reply("206 Partial Content", body, tag, f"Content-Range: bytes {start}-{stop - 1}/{size}")


async def _serve(folder: Path) -> None:
    counts = Counter(requests=0, bytes=0)

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                request = (await reader.readuntil(b"\r\n\r\n")).decode()
                method, target, _ = request.split(" ", 2)
                if target == _COUNTS:
                    writer.writelines(_reply("200 OK", json.dumps(counts).encode()))
                    continue
                await asyncio.sleep(DELAY)
                head, body = _file_reply(folder / unquote(target).lstrip("/"), request)
                body = b"" if method == "HEAD" else body
                counts.update(requests=1, bytes=len(body))
                writer.write(head + body)
                await writer.drain()

    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=256)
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
    return Counter(requests.get(host + _COUNTS, timeout=10).json())


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1])))
