"""A scriptable server with the HTTP interface of llama.cpp or vLLM, on loopback."""

import json
import select
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WAIT_FOR_DISCONNECT = object()


class MockUpstream(ThreadingHTTPServer):
    """Each completion streams the items of `generate(body)`.

    An item is an id, a list of ids, a finish reason (`stop` or `length`), an event's JSON, raw
    bytes, or `WAIT_FOR_DISCONNECT`. `replies` overrides a path: `(status, headers, body)`.
    """

    def __init__(self, engine, tokenizer, first_event_id):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.engine = engine
        self.tokenizer = tokenizer
        self.context_length = 512
        self.model_names = ["model"]
        self.generate = lambda body: [first_event_id, "length"]
        self.replies = {}
        self.requests = []
        self.completions = []
        self.closed_completions = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def encode_item(self, item):
        if isinstance(item, bytes):
            return item
        if not isinstance(item, dict):
            reason = item if isinstance(item, str) else None
            ids = [] if reason else item if isinstance(item, list) else [item]
            if self.engine == "vllm":
                item = {"choices": [{"token_ids": ids, "finish_reason": reason}]}
            else:
                stop_type = {"length": "limit", "stop": "eos", None: ""}[reason]
                item = {"tokens": ids, "stop": bool(reason), "stop_type": stop_type}
        return f"data: {json.dumps(item)}\n\n".encode()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.do_POST()

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.requests.append((self.path, self.headers))
        text_key = "prompt" if server.engine == "vllm" else "content"
        if self.path in server.replies:
            self._send_reply(*server.replies[self.path])
        elif self.path == "/v1/models":
            context = {"meta": {"n_ctx": server.context_length}}
            if server.engine == "vllm":
                context = {"max_model_len": server.context_length}
            models = [{"id": name, "owned_by": server.engine} for name in server.model_names]
            self._send_json({"data": [model | context for model in models]})
        elif self.path == "/tokenize":
            ids = server.tokenizer.encode(body[text_key], add_special_tokens=False)
            self._send_json({"tokens": ids})
        elif self.path == "/detokenize":
            self._send_json({text_key: server.tokenizer.decode(body["tokens"])})
        else:
            server.completions.append(body)
            with suppress(ConnectionError):
                self._stream_items(server.generate(body))
            server.closed_completions.append(body)

    def _send_json(self, value):
        self._send_reply(200, {}, json.dumps(value).encode())

    def _send_reply(self, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _stream_items(self, items):
        self._send_reply(200, {"Content-Type": "text/event-stream"}, b"")
        for item in items:
            if item is WAIT_FOR_DISCONNECT:
                while not select.select([self.connection], [], [], 0.02)[0]:
                    self.wfile.write(b": keep-alive\n\n")
                return
            self.wfile.write(self.server.encode_item(item))
