"""An OpenAI-compatible server on loopback, whose answers a test writes. It gives no token ids."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from seatrial.gateway.endpoints.client import Patience

QUICK = Patience(backoff_seconds=0)


@dataclass
class Refusal:
    status: int
    body: Any
    headers: dict = field(default_factory=dict)


def error(status, message, **more):
    return Refusal(status, {"error": {"message": message, **more}})


def completion(content=None, *, finish="stop", usage=(10, 3), **message):
    body = {"choices": [{"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}]}
    if usage:
        body["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return body


def call(name, arguments, **more):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": "call_0", "type": "function", "function": {"name": name, "arguments": text}, **more}


@dataclass
class Server:
    """`answer(body)` returns a reply's text, a completion or a `Refusal`. It never gets the opening greeting."""

    answer: Any = lambda body: "OK"
    key: str | None = None
    models: tuple = ("served",)
    prefix: str = "/v1"
    takes_any_name: bool = False
    is_down: bool = False
    url: str = ""
    requests: list = field(default_factory=list)
    seen: list = field(default_factory=list)
    """The path and the `Authorization` header of every request."""

    def respond(self, path, authorization, body):
        self.seen.append((path, authorization))
        route = path.partition("?")[0]
        if self.is_down:
            return error(503, "Loading model")
        if route == f"{self.prefix}/models" and self.models:
            return {"data": [{"id": name} for name in self.models]}
        if route != f"{self.prefix}/chat/completions":
            return Refusal(404, {"detail": "Not Found"})
        if self.key and authorization != f"Bearer {self.key}":
            return error(401, f"Incorrect API key provided: {authorization}")
        if self.models and body["model"] not in self.models and not self.takes_any_name:
            return error(404, f"The model `{body['model']}` does not exist.")
        if body["messages"] == [{"role": "user", "content": "Say OK."}]:
            return completion("OK")
        self.requests.append(body)
        answer = self.answer(body)
        return completion(answer) if isinstance(answer, str) else answer


@contextmanager
def serving_endpoint(*arguments, **options):
    server = Server(*arguments, **options)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            answer = server.respond(self.path, self.headers.get("Authorization"), body)
            if not isinstance(answer, Refusal):
                answer = Refusal(200, answer)
            text = (answer.body if isinstance(answer.body, str) else json.dumps(answer.body)).encode()
            self.send_response(answer.status)
            for name, value in {"Content-Length": str(len(text)), **answer.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.handle_error = lambda *_: None  # A client that was stopped has closed its connection.
        threading.Thread(target=http.serve_forever, args=[0.02], daemon=True).start()
        server.url = f"http://127.0.0.1:{http.server_port}"
        try:
            yield server
        finally:
            http.shutdown()


def in_turn(*answers):
    """Gives the answers one after another, and then the last one again."""
    left = list(answers)
    return lambda body: left.pop(0) if len(left) > 1 else left[0]
