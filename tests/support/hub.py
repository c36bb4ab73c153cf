"""A loopback server that speaks as much of the Hub's API as its client needs to read and to upload.

test_hub_stand_in.py runs that client against it.
"""

import base64
import hashlib
import json
import re
import struct
import threading
from collections import Counter
from contextlib import suppress
from urllib.parse import parse_qs, quote, unquote, urlsplit

from support.files import files_in
from support.server import Handler, Seen, Server

_XET_CHUNK = 1 << 16


def is_large(name, data):
    """Whether a file is in large-file storage. The Hub keeps small text in git itself."""
    return bool(data) and not name.endswith((".json", ".jsonl", ".md", ".csv", ".gitattributes"))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_hash(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


class Hub(Server):
    def __init__(self):
        super().__init__(HubHandler)
        self.repositories = {}
        self.private, self.gated = set(), set()
        self.large_files = {}
        self.token = None
        self.page_size = 1000
        self.largest_over_http = 50 * 10**9
        self.limits, self.used = {}, Counter()
        """The requests that a window allows, and has had, for `api` and `resolvers`. Clearing `used` ends a window."""
        self.window_seconds = 300
        self.redirected = []
        """The requests that followed a redirect from a file's address. They are not in `seen`."""
        self.commits = []
        """For each commit made through the API, its id and its number of operations."""
        self.on_commit = lambda: None
        """Called before a commit is made. It may return a status and a message, to refuse it."""
        self.counting = threading.Lock()

    def add_repository(self, name, files, revision="main"):
        """Publish a snapshot, given as a folder or a dict, under a branch or a tag. Returns its commit."""
        files = files if isinstance(files, dict) else files_in(files)
        snapshots = self.repositories.setdefault(name, {})
        commit = hashlib.sha1(repr([len(snapshots), sorted(files.items())]).encode()).hexdigest()
        snapshots[revision] = snapshots[commit] = commit, files
        self.large_files |= {sha256(data): data for path, data in files.items() if is_large(path, data)}
        return commit


class HubHandler(Handler):
    def reply_json(self, content, status=200, headers=()):
        self.reply(status, {"Content-Type": "application/json", **dict(headers)}, json.dumps(content).encode())

    def refuse(self, status, message, code=None, headers=()):
        self.reply_json({"error": message}, status, {"X-Error-Message": message, "X-Error-Code": code, **dict(headers)})
        return True

    def is_refused(self, repo=None, *, reads_files=False):
        """Answers a request that is over the rate limit or lacks a right."""
        server, given = self.server, self.headers.get("Authorization")
        kind = "resolvers" if "/resolve/" in self.path else "api"
        with server.counting:
            server.used[kind] += 1
            is_over = server.used[kind] > server.limits.get(kind, server.used[kind])
        if is_over:
            policy = f'"fixed window";"{kind}";q={server.limits[kind]};w={server.window_seconds}'
            headers = {"RateLimit": f'"{kind}";r=0;t={server.window_seconds}', "RateLimit-Policy": policy}
            return self.refuse(429, "We had to rate limit your IP.", headers=headers)
        if given and server.token and given != f"Bearer {server.token}":
            return self.refuse(401, "Invalid credentials in Authorization header")
        if server.token and not given:
            return self.refuse(401, "Invalid username or password.")
        if repo is not None and repo not in server.repositories:
            missing = (404, "Repository not found", "RepoNotFound")
            return self.refuse(*missing if given else (401, "Invalid username or password."))
        if reads_files and repo in server.gated:
            return self.refuse(403 if given else 401, f"Access to dataset {repo} is restricted.", "GatedRepo")
        return False

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if not path.startswith(("/cdn/", "/api/resolve-cache/", "/xet/")):
            return super().do_GET()
        self.record = Seen(self.command, path, dict(self.headers))
        self.server.redirected.append(self.record)
        with suppress(ConnectionError):
            self.follow(path)
        return None

    do_HEAD = do_GET

    def follow(self, path):
        if route := re.fullmatch(r"/api/resolve-cache/datasets/([^/]+/[^/]+)/(\w+)/(.+)", path):
            if self.server.token and self.headers.get("Authorization") != f"Bearer {self.server.token}":
                return self.refuse(401, "Invalid username or password.")
            data = self.server.repositories[route[1]][route[2]][1][route[3]]
            return self.send_file(data, {"X-Repo-Commit": route[2], "ETag": f'"{git_hash(data)}"'})
        if path.startswith("/xet/"):
            return self.serve_xet(path)
        data = self.server.large_files[path.rpartition("/")[2]]
        if parse_qs(urlsplit(self.path).query).get("Range") not in (None, [self.headers.get("Range")]):
            return self.reply(403, {"Content-Type": "text/plain"}, b"Auth failed: invalid range")
        if "Authorization" in self.headers or len(data) > self.server.largest_over_http:
            return self.reply(400, {"Content-Type": "application/xml"}, b"<Error><Message>Refused</Message></Error>")
        return self.send_file(data, {})

    def serve_xet(self, path):
        """A file is one run of uncompressed chunks, each behind a header of eight bytes."""
        route = re.fullmatch(r"/xet/(v1/reconstructions|xorb)/(\w+)", path)
        if route is None:
            return self.reply(404)
        data = self.server.large_files[route[2]]
        chunks = [data[start : start + _XET_CHUNK] for start in range(0, len(data), _XET_CHUNK)]
        packed = b"".join(struct.pack("<II", len(chunk) << 8, len(chunk) << 8) + chunk for chunk in chunks)
        if route[1] == "xorb":
            return self.reply(206, {"Content-Range": f"bytes 0-{len(packed) - 1}/{len(packed)}"}, packed)
        if int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1]) >= len(data):
            return self.reply(416)
        run = {"range": {"start": 0, "end": len(chunks)}}
        place = {"url": f"{self.server.url}/xet/xorb/{route[2]}", "url_range": {"start": 0, "end": len(packed) - 1}}
        terms = [{"hash": route[2], "unpacked_length": len(data), **run}]
        return self.reply_json({"offset_into_first_range": 0, "terms": terms, "fetch_info": {route[2]: [run | place]}})

    def answer_without_a_file(self, raw_path):
        route = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)/?(.*))?)?", raw_path)
        if route is None:
            return self.reply(404)
        repo, verb, revision, name = route[1], route[2], unquote(route[3] or "main"), unquote(route[4] or "")
        if self.is_refused(repo, reads_files=verb == "resolve"):
            return None
        if revision not in self.server.repositories[repo]:
            return self.refuse(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        commit, files = self.server.repositories[repo][revision]
        if verb in (None, "revision"):
            return self.reply_json({"id": repo, "sha": commit, "private": repo in self.server.private})
        if verb == "xet-read-token":
            access = {"casUrl": f"{self.server.url}/xet", "accessToken": "made-up", "exp": 2**32}
            names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
            return self.reply_json(access, headers=zip(names, access.values(), strict=True))
        if verb == "resolve" and name in files:
            return self.resolve(repo, commit, name, files[name])
        if verb == "tree" and (not name or any(path.startswith(f"{name}/") for path in files)):
            return self.list_tree(repo, files, f"{name}/" if name else "")
        return self.refuse(404, "Entry not found", "EntryNotFound", {"X-Repo-Commit": commit})

    def resolve(self, repo, commit, name, data):
        headers = {"X-Repo-Commit": commit}
        if self.server.faults[self.record.path] and self.command == "GET":
            return self.send_file(data, headers)
        if not is_large(name, data):
            location = f"/api/resolve-cache/datasets/{repo}/{commit}/{quote(name)}"
            return self.reply(307, headers | {"Location": location, "X-Linked-Etag": f'"{git_hash(data)}"'})
        query = f"Signature=made-up-signature&Range={self.headers.get('Range', '')}"
        headers |= {
            "Location": f"http://localhost:{self.server.server_port}/cdn/{sha256(data)}?{query}",
            "X-Linked-Etag": f'"{sha256(data)}"',
            "X-Linked-Size": len(data),
            "X-Xet-Hash": sha256(data),
            "Link": f'<{self.server.url}/api/datasets/{repo}/xet-read-token/{commit}>; rel="xet-auth"',
        }
        return self.reply(302, headers)

    def list_tree(self, repo, files, prefix):
        query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
        inside = sorted(path for path in files if path.startswith(prefix))
        folders = sorted({path[: slash.start()] for path in inside for slash in re.finditer("/", path)})
        paths = [folder for folder in folders if folder.startswith(prefix)] + inside
        if query.get("recursive", "").lower() not in ("true", "1"):
            paths = [path for path in paths if "/" not in path.removeprefix(prefix)]
        start = int(query.get("cursor", 0))
        end = start + self.server.page_size
        following = f"{self.server.url}{urlsplit(self.path).path}?recursive={query.get('recursive')}&cursor={end}"
        entries = [self.entry(repo, path, files.get(path)) for path in paths[start:end]]
        self.reply_json(entries, headers={"Link": f'<{following}>; rel="next"' if end < len(paths) else None})

    def entry(self, repo, path, data):
        if data is None:
            return {"type": "directory", "oid": git_hash(path.encode()), "size": 0, "path": path}
        entry = {"type": "file", "oid": git_hash(data), "size": len(data), "path": path}
        if is_large(path, data):
            digest = "*" * 64 if repo in self.server.gated else sha256(data)
            pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(data)}\n".encode()
            large = {"oid": digest, "size": len(data), "pointerSize": len(pointer)}
            entry |= {"oid": git_hash(pointer), "lfs": large, "xetHash": digest}
        return entry

    def do_POST(self):
        """The Hub's API for uploads. Large files go through Git LFS."""
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.seen.append(Seen(self.command, path, dict(self.headers)))
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.command == "PUT":
            server.large_files[sha256(body)] = body
            return self.reply(200)
        if self.is_refused():
            return None
        if route := re.fullmatch(r"/api/datasets/(.+)/commit/main", path):
            return self.commit(route[1], [json.loads(line) for line in body.splitlines()])
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if route := re.fullmatch(r"/api/datasets/(.+)/preupload/main", path):
            return self.reply_json({"files": [self.mode(route[1], file) for file in json.loads(body)["files"]]})
        if path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{server.url}/lfs"}}}
            objects = [
                item | ({} if item["oid"] in server.large_files else upload) for item in json.loads(body)["objects"]
            ]
            return self.reply_json({"transfer": "basic", "objects": objects})
        return self.reply_json({}, 200 if path == "/api/validate-yaml" else 404)

    do_PUT = do_POST

    def create(self, asked):
        server, name = self.server, f"{asked['organization']}/{asked['name']}"
        status = 409 if name in server.repositories else 200
        if status == 200:
            server.add_repository(name, {".gitattributes": b""})
            server.private |= {name} if asked.get("private") or asked.get("visibility") == "private" else set()
        self.reply_json({"url": f"{server.url}/datasets/{name}"}, status)

    def mode(self, repo, file):
        name, present = file["path"], self.server.repositories[repo]["main"][1].get(file["path"])
        answer = {
            "path": name,
            "uploadMode": "lfs" if is_large(name, file["size"]) else "regular",
            "shouldIgnore": False,
        }
        return (
            answer if present is None else answer | {"oid": (sha256 if is_large(name, present) else git_hash)(present)}
        )

    def commit(self, name, lines):
        if refusal := self.server.on_commit():
            return self.refuse(*refusal)
        parent, files = self.server.repositories[name]["main"]
        if lines[0]["value"].get("parentCommit", parent) != parent:
            return self.refuse(412, "A commit has happened since. Please refresh and try again.")
        files = dict(files)
        for line in lines[1:]:
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif files.pop(value["path"], None) is None:
                return self.refuse(404, "A file with this name doesn't exist", "EntryNotFound")
        commit = self.server.add_repository(name, files)
        self.server.commits.append((commit, len(lines) - 1))
        return self.reply_json({"commitOid": commit, "commitUrl": f"hf://datasets/{name}/commit/{commit}"})
