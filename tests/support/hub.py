"""A loopback server that speaks as much of the Hub's API as its client needs to read and to upload."""

import base64
import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

from support.files import files_in
from support.server import Handler, Seen, Server


class Hub(Server):
    def __init__(self):
        super().__init__(HubHandler)
        self.repositories = {}
        self.private = set()
        self.large_files = {}
        self.token = None

    def add_repository(self, name, files, revision="main"):
        """Publish a snapshot, given as a folder or a dict, under a branch or a tag. Returns its commit."""
        files = files if isinstance(files, dict) else files_in(files)
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        snapshots = self.repositories.setdefault(name, {})
        snapshots[revision] = snapshots[commit] = commit, files
        return commit


class HubHandler(Handler):
    def do_POST(self):
        """The Hub's API for uploads. Files that are not text go through Git LFS, as they do there."""
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.seen.append(Seen(self.command, path, dict(self.headers)))
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.command == "PUT":
            server.large_files[hashlib.sha256(body).hexdigest()] = body
            return self.reply(200)
        if self.lacks_the_token():
            return self.reply(401)
        if route := re.fullmatch(r"/api/datasets/(.+)/commit/main", path):
            return self.reply_json(self.commit(route[1], map(json.loads, body.splitlines())))
        asked = json.loads(body)
        if path == "/api/repos/create":
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in server.repositories else 200
            if status == 200:
                server.add_repository(name, {".gitattributes": b""})
                server.private |= {name} if asked.get("private") or asked.get("visibility") == "private" else set()
            return self.reply_json({"url": f"{server.url}/datasets/{name}"}, status)
        if path.endswith("/preupload/main"):
            modes = {f["path"]: "regular" if f["path"].endswith((".json", ".md")) else "lfs" for f in asked["files"]}
            files = [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]
            return self.reply_json({"files": files})
        if path.endswith("/info/lfs/objects/batch"):
            objects = [item | {"actions": {"upload": {"href": f"{server.url}/lfs"}}} for item in asked["objects"]]
            return self.reply_json({"transfer": "basic", "objects": objects})
        return self.reply_json({}, 200 if path == "/api/validate-yaml" else 404)

    do_PUT = do_POST

    def commit(self, name, lines):
        files = dict(self.server.repositories[name]["main"][1])
        for line in lines:
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        commit = self.server.add_repository(name, files)
        return {"commitOid": commit, "commitUrl": f"hf://datasets/{name}/commit/{commit}"}

    def lacks_the_token(self):
        return self.server.token and self.headers.get("Authorization") != f"Bearer {self.server.token}"

    def reply_json(self, content, status=200):
        self.reply(status, {"Content-Type": "application/json"}, json.dumps(content).encode())

    def answer_without_a_file(self, raw_path):
        route = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(\w+)(?:/([^/]+)/?(.*))?)?", raw_path)
        if route is None or route[1] not in self.server.repositories:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if self.lacks_the_token():
            return self.reply(401)
        snapshots = self.server.repositories[route[1]]
        verb, revision, name = route[2], unquote(route[3] or "main"), unquote(route[4] or "")
        if revision not in snapshots:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = snapshots[revision]
        if verb == "resolve" and name in files:
            return self.send_file(files[name], {"X-Repo-Commit": commit})
        if verb in (None, "revision"):
            return self.reply_json({"id": route[1], "sha": commit, "private": route[1] in self.server.private})
        listed = [path for path in files if not name or path.startswith(f"{name}/")]
        if verb == "tree" and (listed or not name):
            entries = [{"type": "file", "path": path, "size": len(files[path]), "oid": commit} for path in listed]
            return self.reply_json(entries)
        return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
