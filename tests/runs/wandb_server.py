"""As much of W&B's server as its client needs, on loopback."""

import json
import re
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Run:
    def __init__(self):
        self.fields, self.lines, self.files, self.summary, self.exit_code = {}, {}, {}, "{}", None

    @property
    def history(self):
        return [json.loads(line) for _, line in sorted(self.lines.items())]

    @property
    def config(self):
        return {key: each["value"] for key, each in json.loads(self.fields["config"]).items()}


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.runs, self.deleted = [], defaultdict(Run), set()
        self.errors = {}  # the HTTP status for paths that contain the key
        self.stopped = False  # the Stop button
        self.sweep_jobs = []
        self.seconds_per_file, self.one_file = 0, threading.Lock()

    def handle_error(self, *_):
        """The client hangs up when it gives up."""

    def delete(self, name):
        self.deleted.add(name)
        del self.runs[name]

    def query(self, operation, variables):
        name = variables.get("name")
        if operation == "UpsertBucket":
            if (name := name or variables["id"]) in self.deleted:
                return 409, {"errors": [{"message": f"run {name} was previously created and deleted"}]}
            fields = self.runs[name].fields
            fields |= {key: value for key, value in variables.items() if value is not None}
            project = {"id": "1", "name": fields["project"], "entity": {"id": "1", "name": "team"}}
            bucket = {"id": name, "name": name, "sweepName": fields.get("sweep"), "project": project}
            data = {"upsertBucket": {"bucket": bucket}}
        elif operation == "RunResumeStatus" and name in self.runs:
            run = self.runs[name]
            bucket = {"historyLineCount": len(run.lines), "eventsLineCount": 0, "logLineCount": 0}
            tails = {"historyTail": json.dumps([*run.lines.values()][-1:]), "eventsTail": "[]"}
            stored = {"config": run.fields["config"], "summaryMetrics": run.summary, "wandbConfig": '{"t": 1}'}
            data = {"model": {"bucket": bucket | tails | stored}}
        elif operation == "CreateRunFiles":
            url = f"{self.url}/upload/{variables['run']}"
            files = [{"name": file, "uploadUrl": f"{url}/{file}"} for file in variables["files"]]
            data = {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        elif operation == "CreateAgent":
            data = {"createAgent": {"agent": {"id": "agent"}}}
        elif "Heartbeat" in operation:
            jobs, self.sweep_jobs = self.sweep_jobs, []
            data = {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(jobs)}}
        elif "Viewer" in operation:
            data = {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"}}
        else:
            data = {}
        return 200, {"data": data}

    def stream(self, name, body):
        if name in self.deleted:
            return 404, {"error": "run not found"}
        run = self.runs[name]
        if history := body.get("files", {}).get("wandb-history.jsonl"):
            run.lines |= dict(enumerate(history["content"], history["offset"]))
        if summary := body.get("files", {}).get("wandb-summary.json"):
            run.summary = summary["content"][-1]
        run.exit_code = body.get("exitcode")
        return 200, {"stopped": self.stopped}

    def answer(self, path, body):
        self.requests.append(path)
        for part, status in self.errors.items():
            if part in path:
                return status, {}
        if path == "/graphql":
            body = json.loads(body)
            return self.query(re.search(r"(?:query|mutation) (\w+)", body["query"])[1], body.get("variables") or {})
        if path.endswith("/file_stream"):
            return self.stream(path.split("/")[-2], json.loads(body))
        if path.startswith("/upload/"):
            name, file = path.removeprefix("/upload/").split("/", 1)
            with self.one_file:
                time.sleep(self.seconds_per_file)
            self.runs[name].files[file] = body
        return 200, {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, answer = self.server.answer(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass
