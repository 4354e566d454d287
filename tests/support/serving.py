"""Serve an aiohttp application on loopback, in a thread, for as long as a test needs it."""

import socket
from contextlib import contextmanager

from aiohttp import web
from anyio.from_thread import start_blocking_portal


@contextmanager
def serving(*routes):
    """Yield the URL of a server with these routes."""
    app = web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
    with start_blocking_portal() as portal, socket.create_server(("127.0.0.1", 0)) as listener:
        portal.call(runner.setup)
        portal.call(web.SockSite(runner, listener).start)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            portal.call(runner.cleanup)


@contextmanager
def refusing():
    """Yield the URL of a port that the test holds, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
