"""An OpenAI-compatible server on loopback that answers like the fake engine, and has none of the engines' extras."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEYS = {"model", "prompt", "max_tokens", "temperature", "logprobs"}


def _answer(path, body):
    if path == "/v1/models":
        return 200, {"data": [{"id": "plain"}, {"id": "tuned", "parent": "plain"}]}
    if path != "/v1/completions":
        return 404, {"detail": "Not Found"}
    if extra := body.keys() - KEYS:
        return 400, {"error": {"message": f"unknown {sorted(extra)}"}}
    tokens = [chr(65 + len(body["prompt"]) % 26)] * body["max_tokens"]
    logprobs = [-ord(token) / 10 - (body["model"] == "tuned") for token in tokens]
    return 200, {"choices": [{"text": "".join(tokens), "logprobs": {"tokens": tokens, "token_logprobs": logprobs}}]}


@contextlib.contextmanager
def serving_api(key=None, completion=None):
    """Yields the server, with its `url`, what it was `asked`, and (status, headers) `errors` to send first.

    `completion` makes the reply to a request for one, as JSON or as bytes.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            given, headers = self.headers.get("Authorization"), {}
            server.asked.append(self.path)
            status, content = _answer(self.path, body)
            if completion and self.path == "/v1/completions":
                status, content = 200, completion(body)
            if key and given != f"Bearer {key}":
                status, content = 401, {"error": f"{given} is wrong"}
            if server.errors:
                (status, headers), content = server.errors.pop(0), {"message": "not now"}
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.errors, server.url = [], [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
