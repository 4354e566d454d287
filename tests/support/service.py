"""A loopback server that stands for a paid service: it answers with numbers, and counts its requests."""

import random
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Service:
    def __init__(self):
        self.calls, self.answer = Counter(), lambda name: random.SystemRandom().random()
        service = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                service.calls[self.path[1:]] += 1
                answer = repr(service.answer(self.path[1:])).encode()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(answer)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def take_calls(self):
        """Return the requests since the last time, but for those of constructors."""
        calls, self.calls = self.calls, Counter()
        del calls["connect"]
        return calls

    def switch_off(self):
        self._server.shutdown()
        self._server.server_close()


@contextmanager
def serving(monkeypatch):
    """Yield a service with unseeded answers, which served.py finds."""
    service = Service()
    monkeypatch.setenv("SERVICE_URL", service.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    try:
        yield service
    finally:
        service.switch_off()
