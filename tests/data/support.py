"""A teacher on loopback that adds two numbers, and shorthands for building pairs."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from thinkless_trl.data.pair_builder import build_pairs
from thinkless_trl.data.pair_config import PairConfig


def user(text):
    return [{"role": "user", "content": text}]


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def build(source, name="pairs.jsonl", **settings):
    output = Path(source).with_name(name)
    report = build_pairs(PairConfig(source, str(output), **settings))
    return read(output), report


def sums(count):
    return [
        {"problem": f"Add {n} and 1.", "answer": str(n + 1), "response": f"Hm.</think>\\boxed{{{n + 1}}}"}
        for n in range(count)
    ]


class Teacher(ThreadingHTTPServer):
    """`twist(number, request)` may give another reply: an error's status and text, or a choice."""

    request_queue_size = 64

    def __init__(self, twist=lambda number, request: None, reasons=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.twist, self.reasons, self.asked, self.requests = twist, reasons, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        """A killed client breaks its connections."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"object": "list", "data": [{"id": "adder", "object": "model"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        number = int(re.search(r"Add (\d+)", request["messages"][-1]["content"])[1])
        self.server.asked.append(number)
        self.server.requests.append(request)
        twist = self.server.twist(number, request)
        if isinstance(twist, tuple):
            return self.send(twist[0], {"error": {"message": twist[1]}})
        message = {"content": f"It is \\boxed{{{number + 1}}}."}
        message |= {"reasoning": "Count on."} if self.server.reasons else {}
        choice = {"index": 0, "message": message, "finish_reason": "stop"} | (twist or {})
        return self.send(200, {"choices": [choice], "usage": {"completion_tokens": 5}})

    def send(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
