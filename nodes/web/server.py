"""Runs an aiohttp application on its own thread."""

import asyncio
import logging
import os
import socket
import threading

from aiohttp import web
from aiohttp.http import HttpProcessingError

from flowprofile.nodes.core.addresses import Address
from flowprofile.nodes.core.errors import AddressError

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_S = 0.2


def _is_server_error(record: logging.LogRecord) -> bool:
    """Filter out errors of malformed requests, which would quote the request and its token."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | ConnectionError)


def _omits_subprotocols(record: logging.LogRecord) -> bool:
    """aiohttp logs a client's subprotocols if it supports none, and the token is one of them."""
    return "protocols" not in str(record.msg)


class ServerThread:
    """Listens from construction until `close`. `address` has the bound port if 0 was requested."""

    def __init__(self, app: web.Application, address: Address) -> None:
        log.addFilter(_is_server_error)  # adding the same filter again has no effect
        logging.getLogger("aiohttp.websocket").addFilter(_omits_subprotocols)
        listener = _create_listener(address)
        self.address = address._replace(port=listener.getsockname()[1])
        self._loop = asyncio.new_event_loop()
        self._stopped = self._loop.create_future()
        self._thread = threading.Thread(
            target=self._run, args=(app, listener), name="web", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set_result, None)
        self._thread.join(SHUTDOWN_TIMEOUT_S)

    def _run(self, app: web.Application, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(app, listener))

    async def _serve(self, app: web.Application, listener: socket.socket) -> None:
        runner = web.AppRunner(
            app,
            logger=log,
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=75,
            shutdown_timeout=SHUTDOWN_TIMEOUT_S / 4,
        )
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await self._stopped
        assert runner.server
        for connection in runner.server.connections:
            if connection.transport:
                connection.transport.abort()  # a graceful close would wait for a slow viewer
        await runner.cleanup()


def _create_listener(address: Address) -> socket.socket:
    try:
        family, *_, socket_address = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(socket_address, family=family)
    except socket.gaierror, UnicodeError:
        cause = "there is no such host"
    except OSError as error:
        cause = os.strerror(error.errno or 0)
    raise AddressError(f"the dashboard cannot listen on {address}: {cause}; give --web HOST:PORT")
