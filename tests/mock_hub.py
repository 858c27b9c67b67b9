"""A Hub on loopback with one repository, org/repo."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # name or commit -> (commit, files)
        self.requests = 0
        self.downloads = []
        self.failing = set()  # files that it will not serve
        self.refusal = None  # (status, error code) for every request

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[revision] = self.revisions[commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        listing = re.fullmatch(r"/api/models/org/repo/revision/([^/]+)", path)
        match = listing or re.fullmatch(r"/org/repo/resolve/([^/]+)/(.+)", path)
        hub.requests += 1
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
            hub.downloads.append(name)
        etag = hashlib.sha1(files[name]).hexdigest()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])

    do_HEAD = do_GET

    def refuse(self, status, code):
        self.reply(status, {"X-Error-Code": code}, b"")

    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(monkeypatch, cache):
    """Point this process and its children at a new Hub, and at an empty cache."""
    from huggingface_hub import constants

    resolve = socket.getaddrinfo

    def only_this_hub(host, port, *arguments, **options):
        assert (host, port) == hub.server_address, f"a request for {host} would leave the mock"
        return resolve(host, port, *arguments, **options)

    with Hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(socket, "getaddrinfo", only_this_hub)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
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
