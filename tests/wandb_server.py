"""As much of a W&B server as the real client needs to sync offline runs, on the loopback."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
        if self.path.endswith("file_stream"):
            # The real one writes at the given line too, so a client that does not resume replaces the history.
            if lines := (request.get("files") or {}).get("wandb-history.jsonl"):
                self.server.history[lines["offset"] :] = lines["content"]
            self.reply({})
        else:
            self.reply({"data": self.answer(request["query"], request.get("variables") or {})})

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply({})

    def answer(self, query, variables):
        history, project = self.server.history, {"name": "attnres", "entity": {"name": "me"}}
        if "upsertBucket" in query:
            self.server.exists = True
            return {"upsertBucket": {"bucket": {"id": "1", "name": variables.get("name"), "project": project}}}
        if "historyTail" in query and self.server.exists:
            run = {"id": "1", "name": variables["name"], "historyLineCount": len(history), "eventsLineCount": 0}
            run |= {"logLineCount": 0, "historyTail": json.dumps(history[-1:]), "eventsTail": "[]", "config": "{}"}
            return {"model": project | {"bucket": run | {"summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.server.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}"}, "serverInfo": {"features": []}}

    def reply(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.history, server.exists, server.url = [], False, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
