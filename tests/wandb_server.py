"""A stand-in for wandb's server on loopback, which keeps what a client sends it."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Run:
    def __init__(self):
        self.lines, self.summary, self.config, self.exit_codes = [], {}, "{}", []
        self.fields = {}

    @property
    def rows(self):
        return list(map(json.loads, self.lines))


class WandbServer(ThreadingHTTPServer):
    """It is the client's proxy too, so that a request for any other host ends in ``strays``."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.files, self.strays = defaultdict(Run), {}, []
        self.artifacts, self.committed, self.received = {}, [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def environment(self, home):
        """For a user who is logged in here, and whose wandb talks to nobody else."""
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), self.url)
        proxies["NO_PROXY"] = "127.0.0.1"
        folders = ("CONFIG", "CACHE", "DATA")
        return {
            **proxies,
            **{name.lower(): value for name, value in proxies.items()},
            **{f"WANDB_{name}_DIR": str(home / name.lower()) for name in folders},
            "NETRC": str(home / "none"),
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_DISABLE_STATS": "true",
            # With these two, wandb has no reason to ask a cloud's metadata service.
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url,
            "WANDB_DOCKER": "image",
        }

    def stream(self, name, body):
        """A run's files arrive as lines, which overwrite those from their offset on."""
        run, files = self.runs[name], body.get("files") or {}
        if part := files.get("wandb-history.jsonl"):
            run.lines[part["offset"] : part["offset"] + len(part["content"])] = part["content"]
        if part := files.get("wandb-summary.json"):
            run.summary = json.loads(part["content"][-1])
        if body.get("complete"):
            run.exit_codes.append(body.get("exitcode", 0))
        return {"exitcode": None, "limits": {}}

    def graphql(self, query, given):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        answer, given = getattr(self, f"_{operation}", lambda _: {}), given or {}
        return {"data": answer(given.get("input", given))}

    def _Viewer(self, _):
        flags = json.dumps({"code_saving_enabled": True})
        return {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": flags}}

    def _ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": []}}

    def _RunResumeStatus(self, given):
        bucket = None
        if (run := self.runs.get(given["name"])) is not None:
            bucket = {"id": given["name"], "name": given["name"], "config": run.config}
            bucket |= {"historyLineCount": len(run.lines), "eventsLineCount": 0, "logLineCount": 0}
            bucket |= {"historyTail": json.dumps(run.lines[-1:]), "eventsTail": "[]", "tags": []}
            bucket |= {"summaryMetrics": json.dumps(run.summary), "wandbConfig": '{"t": 1}'}
        return {"model": {"id": "1", "name": given["project"], "bucket": bucket}}

    def _UpsertBucket(self, given):
        name = given.get("name") or given["id"]
        run = self.runs[name]
        run.config = given.get("config") or run.config
        run.fields = {key: value for key, value in given.items() if value} | run.fields
        project = {"id": "1", "name": "deepinv", "entity": {"id": "1", "name": "me"}}
        bucket = {"id": name, "name": name, "displayName": name, "project": project}
        return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.lines)}}}

    def _RunStoppedStatus(self, _):
        return {"project": {"run": {"stopped": False}}}

    def _upload(self, name):
        return {"name": name, "uploadUrl": f"{self.url}/files/{name}", "uploadHeaders": []}

    def _CreateRunFiles(self, given):
        files = list(map(self._upload, given["files"]))
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def _ArtifactType(self, _):
        return {"project": {"artifact": None}}

    def _CreateArtifact(self, given):
        self.artifacts[name := given["artifactCollectionName"]] = given["artifactTypeName"]
        return {"createArtifact": {"artifact": {"id": name, "state": "PENDING"}}}

    def _CreateArtifactManifest(self, given):
        file = {"id": "1", **self._upload(f"{given['artifactID']}.manifest")}
        return {"createArtifactManifest": {"artifactManifest": {"id": "1", "file": file}}}

    def _CreateArtifactFiles(self, given):
        edges = [
            {"node": self._upload(f"{one['artifactID']}/{one['name']}") | {"artifact": {"id": "1"}}}
            for one in given["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def _CommitArtifact(self, given):
        self.committed.append(given["artifactID"])
        return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": ""}}}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, value, status=200):
        content = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _handle(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.received.append(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        if not self.path.startswith("/"):
            server.strays.append(self.path)
            self._answer({}, 403)
        elif path == "/graphql":
            request = json.loads(body)
            self._answer(server.graphql(request["query"], request.get("variables")))
        elif path.endswith("/file_stream"):
            self._answer(server.stream(path.split("/")[-2], json.loads(body)))
        elif self.command == "PUT":
            server.files[path.removeprefix("/files/")] = body
            self._answer({})
        else:
            self._answer({}, 404)

    do_GET = do_POST = do_PUT = do_CONNECT = _handle
