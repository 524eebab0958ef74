"""A test double of a chat service's webhook, on the loopback address."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T000-private-part"


class WebhookDouble:
    """Answers with each of `statuses` in turn, and then with 200. None means no answer at all."""

    def __init__(self, *statuses):
        self.texts = []
        self.requests = 0
        self._closing = threading.Event()
        double, statuses = self, list(statuses)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                assert self.headers["Content-Type"] == "application/json" and list(body) == ["text"]
                status = statuses.pop(0) if statuses else 200
                if status == 200:
                    double.texts.append(body["text"])
                double.requests += 1
                if status is None:
                    double._closing.wait()
                    return
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/hooks/{SECRET}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
