"""A Hub on loopback with one repository, org/repo, which also answers to its older name, repo."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # name or commit -> (commit, files)
        self.requests = 0
        self.downloads = []  # whole files
        self.previewed = 0  # bytes that were asked for by range
        self.serves_ranges = True
        self.pulls = []  # (author, its commit, the commit before that), numbered from 1
        self.failing = set()  # files that it will not serve
        self.refusal = None  # (status, error code) for every request

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(b"".join([repr([*files]).encode(), *files.values()])).hexdigest()
        self.revisions[revision] = self.revisions[commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        listing = re.fullmatch(r"/api/models/(?:org/)?repo/revision/([^/]+)", path)
        match = listing or re.fullmatch(r"/(?:org/)?repo/resolve/([^/]+)/(.+)", path)
        hub.requests += 1
        if not hub.refusal and (answer := self.about_pulls(unquote(path))) is not None:
            return self.reply(200, {}, json.dumps(answer).encode())
        if hub.refusal or not match:
            return self.refuse(*hub.refusal or (404, "RepoNotFound"))
        if unquote(match[1]) not in hub.revisions:
            return self.refuse(404, "RevisionNotFound")
        commit, files = hub.revisions[unquote(match[1])]
        if listing:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "org/repo", "sha": commit, "siblings": siblings}
            return self.reply(200, {}, json.dumps(info).encode())
        name = unquote(match[2])
        if self.command == "GET":
            if name in hub.failing:
                return self.refuse(400, "Failure")
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                if hub.serves_ranges:
                    part = files[name][int(span[1]) : int(span[2]) + 1]
                    hub.previewed += len(part)
                    extent = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(files[name])}"
                    return self.reply(206, {"Content-Range": extent}, part)
            else:
                hub.downloads.append(name)
        etag = hashlib.sha1(files[name]).hexdigest()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])

    do_HEAD = do_GET

    def about_pulls(self, path):
        pulls, date = self.server.pulls, "2024-01-01T00:00:00.000Z"
        if path == "/api/models/org/repo/discussions":
            common = {"title": "Adding `safetensors` variant of this model", "createdAt": date}
            common |= {"status": "open", "isPullRequest": True}
            common["repo"] = {"name": "org/repo", "type": "model"}
            listed = [
                common | {"num": number, "author": {"name": author}}
                for number, (author, *_) in enumerate(pulls, 1)
            ]
            return {"count": len(listed), "start": 0, "discussions": listed}
        if pull := re.fullmatch(r"/api/models/org/repo/commits/refs/pr/(\d+)", path):
            common = {"authors": [], "date": date, "title": "", "message": ""}
            return [common | {"id": commit} for commit in pulls[int(pull[1]) - 1][1:]]
        return None

    def refuse(self, status, code):
        self.reply(status, {"X-Error-Code": code}, b"")

    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a preview hangs up once it has enough
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """Point this process and its children at a new Hub, and at an empty cache."""
    from huggingface_hub import constants

    resolve = socket.getaddrinfo

    def only_loopback(host, port, *arguments, **options):
        assert host == hub.server_address[0], f"a request for {host} would leave this machine"
        return resolve(host, port, *arguments, **options)

    with Hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
