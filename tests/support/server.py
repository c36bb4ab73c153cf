"""A loopback server that serves files, and misbehaves on request."""

import gzip
import hashlib
import re
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from support.files import files_in


@dataclass
class Fault:
    """How to answer one GET."""

    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    drop_at: int | None = None
    stall_at: int | None = None
    ignore_range: bool = False
    gzipped: bool = False
    without: tuple = ()


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    sent: int = 0


def path_of(url):
    """Where a mirror keeps a URL. A path stays as it is."""
    return url if url.startswith("/") else "/" + unquote(url.partition("://")[2])


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.faults = defaultdict(list)
        self.headers = {}
        """What every file is sent with. None leaves a header out."""
        self.seen = []
        self.stalled = threading.Event()
        self.released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def add(self, url, data):
        """Serve `data` at a path, or where a mirror keeps a URL. Returns its address here."""
        self.files[path_of(url)] = data
        return self.url + path_of(url)

    def add_folder(self, url, folder):
        for name, data in files_in(folder).items():
            self.add(f"{url.rstrip('/')}/{name}", data)

    def misbehave(self, url, *faults):
        """Answer the next GETs of a file with these faults, one each."""
        self.faults[path_of(url)] += faults

    def gets(self, containing=""):
        return [seen for seen in self.seen if seen.method == "GET" and containing in seen.path]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        raw_path = urlsplit(self.path).path
        self.record = Seen(self.command, unquote(raw_path), dict(self.headers))
        self.server.seen.append(self.record)
        with suppress(ConnectionError):
            if self.record.path in self.server.files:
                self.send_file(self.server.files[self.record.path], {})
            else:
                self.answer_without_a_file(raw_path)

    do_HEAD = do_GET

    def answer_without_a_file(self, _raw_path):
        self.reply(404)

    def reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, data, headers):
        waiting = self.server.faults[self.record.path]
        fault = waiting.pop(0) if waiting and self.command == "GET" else Fault()
        if fault.status:
            return self.reply(fault.status, fault.headers, fault.body)
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "Accept-Ranges": "bytes"} | headers
        if fault.gzipped:
            data, headers["Content-Encoding"] = gzip.compress(data), "gzip"
        start, stop, status = 0, len(data), 200
        if (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))) and not fault.ignore_range:
            start, stop, status = int(asked[1]), min(int(asked[2] or stop) + 1, stop), 206
            if start >= len(data):
                return self.reply(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        headers |= {"Content-Length": stop - start, **self.server.headers, **fault.headers}
        headers |= dict.fromkeys(fault.without)
        self.reply(status, headers)
        if self.command == "GET":
            end = next((end for end in (fault.drop_at, fault.stall_at) if end is not None), stop)
            for offset in range(start, end, 1 << 16):
                self.record.sent += self.wfile.write(data[offset : min(offset + (1 << 16), end)])
            if fault.stall_at is not None:
                self.server.stalled.set()
                self.server.released.wait(60)
        return None


def fetched(server):
    """The names of the files whose content was asked for."""
    return sorted({seen.path.rpartition("/")[2] for seen in server.gets() if not seen.path.startswith("/api/")})
