"""The dashboard's routes, and the guards in front of them."""

import asyncio
import contextlib
import functools
import gzip
import hmac
import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from importlib import resources
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from ftrt import _net
from ftrt.coord.monitor.dashboard import metrics
from ftrt.coord.net import admin
from ftrt.coord.status import PassedOn
from ftrt.errors import ConfigError, Refused

T = TypeVar("T")

FRESH_S = 0.25
REST_PER_WORK = 50
LIGHTHOUSE_TIMEOUT_S = 3.0
DYING_S = 3.0
"""How long a kill waits for the process to end."""
FAREWELL_S = 1.0
MAX_BODY_BYTES = 64 << 10

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
} | {
    f"/{name}.js": (f"{name}.js", "text/javascript")
    for name in ("page", "text", "charts", "replicas", "orders")
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# What a visitor's bad request makes aiohttp log is no news about the job.
_http_logger = logging.getLogger("ftrt.dashboard.http")
_http_logger.addFilter(
    lambda record: not (record.exc_info and "http_exceptions" in record.exc_info[0].__module__)
)


class _Order(msgspec.Struct):
    replica_id: str
    secret: str = ""
    process: str = ""


async def _in_thread(work: Callable[[], T]) -> T:
    """A daemon thread: an executor's would hold up the exit while the lighthouse is away."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="ftrt-dashboard-request", daemon=True).start()
    return await asyncio.wrap_future(future)


class _Shared:
    """A view of the status that is rendered once for however many visitors there are."""

    def __init__(self, render: Callable[[], bytes], content_type: str) -> None:
        self._render, self._content_type = render, content_type
        self._lock = asyncio.Lock()
        self._until = 0.0
        self._plain = self._zipped = b""
        self._error: str | None = None

    def _refresh(self) -> None:
        worked = time.thread_time()
        try:
            self._plain = self._render()
            self._zipped, self._error = gzip.compress(self._plain, 1), None
        except (OSError, ConfigError) as error:
            self._error = str(error)
        rest_s = (time.thread_time() - worked) * REST_PER_WORK
        self._until = time.monotonic() + min(max(rest_s, FRESH_S), 5.0)

    async def respond(self, request: web.Request) -> web.Response:
        async with self._lock:
            if time.monotonic() >= self._until:
                await _in_thread(self._refresh)
        if self._error is not None:
            raise web.HTTPServiceUnavailable(text=self._error)
        headers = {"Content-Type": self._content_type}
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            return web.Response(body=self._zipped, headers=headers | {"Content-Encoding": "gzip"})
        return web.Response(body=self._plain, headers=headers)


class App:
    def __init__(self, lighthouse: str, names: set[str], private: bool, secret: str | None) -> None:
        """`names` are the hosts that it answers to. `private` if it listens on loopback."""
        self._lighthouse, self._private, self._secret = lighthouse, private, secret
        self._names = {name.lower().rstrip(".") for name in names}
        self._pages: set[web.WebSocketResponse] = set()

    async def serve(self, listener: socket.socket, stop: asyncio.Event) -> None:
        @web.middleware
        async def guard(
            request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
        ) -> web.StreamResponse:
            self._check_host(request)
            return await handler(request)

        app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
        app.on_response_prepare.append(_add_headers)
        for path in _FILES:
            app.router.add_get(path, _file)
        status = _Shared(self._status_json, "application/json")
        app.router.add_get("/status.json", status.respond)
        scrape = _Shared(self._metrics, metrics.CONTENT_TYPE)
        app.router.add_get("/metrics", scrape.respond)
        app.router.add_get("/kill", self._kill_needs)
        app.router.add_post("/kill", self._kill)
        app.router.add_post("/drain", self._drain)
        app.router.add_get("/farewell", self._await_farewell)
        runner = web.AppRunner(app, access_log=None, logger=_http_logger, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            await stop.wait()
            if self._pages:
                await self._say_farewell()
        finally:
            await runner.cleanup()

    def _status_json(self, timeout_s: float = LIGHTHOUSE_TIMEOUT_S) -> bytes:
        return msgspec.json.encode(admin.fetch_status(self._lighthouse, timeout_s, curves=True))

    def _metrics(self) -> bytes:
        return metrics.render(admin.fetch_status(self._lighthouse, LIGHTHOUSE_TIMEOUT_S))

    async def _await_farewell(self, request: web.Request) -> web.WebSocketResponse:
        """A launcher exits too soon after its job's end for a page that polls to see that end."""
        _require_own_page(request)
        page = web.WebSocketResponse(max_msg_size=MAX_BODY_BYTES)
        await page.prepare(request)
        self._pages.add(page)
        try:
            await page.receive()
        finally:
            self._pages.discard(page)
        return page

    async def _say_farewell(self) -> None:
        with contextlib.suppress(OSError, ConfigError):  # which includes a timeout
            last = (await _in_thread(lambda: self._status_json(FAREWELL_S))).decode()
            async with asyncio.timeout(FAREWELL_S):
                sends = (page.send_str(last) for page in self._pages)
                await asyncio.gather(*sends, return_exceptions=True)
                await asyncio.gather(*(p.close() for p in self._pages), return_exceptions=True)

    def _check_host(self, request: web.Request) -> None:
        """Another site can point its own name at this address, and would then count as us."""
        if request.path == "/metrics" and not self._private:
            return  # scrapers come by whatever name their discovery gives
        try:
            name = urlsplit(f"//{request.headers.get('Host', 'localhost')}").hostname or ""
            if name.rstrip(".") not in self._names:
                ipaddress.ip_address(name)
        except ValueError:
            raise web.HTTPForbidden(
                text="the dashboard does not answer to this host name: use its IP address, or "
                "give the name in --dashboard or FTRT_HOST"
            ) from None

    async def _kill_needs(self, request: web.Request) -> web.Response:
        return web.json_response({"needs_secret": self._secret is not None})

    async def _kill(self, request: web.Request) -> web.Response:
        order = await self._authorised(request, "kill")
        name, reply = order.replica_id, await self._pass_on(admin.kill_replica, order)
        order.process, until = reply.process, time.monotonic() + DYING_S
        while not reply.ended and time.monotonic() < until:
            await asyncio.sleep(0.1)
            try:
                reply = await self._pass_on(admin.kill_replica, order)
            except web.HTTPException:  # the order stands, though the lighthouse has gone
                break
        if reply.ended:
            return web.json_response({"killed": name, "ended": True})
        return web.json_response({"killing": name, "ended": False}, status=202)

    async def _drain(self, request: web.Request) -> web.Response:
        order = await self._authorised(request, "drain")
        await self._pass_on(admin.drain_replica, order)
        return web.json_response({"draining": order.replica_id})

    async def _authorised(self, request: web.Request, verb: str) -> _Order:
        _require_own_page(request)
        if request.content_type != "application/json":  # which no form can send
            raise web.HTTPUnsupportedMediaType(text="send application/json")
        try:
            order = msgspec.json.decode(await request.read(), type=_Order)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f'send {{"replica_id": …}}: {error}') from None
        if self._secret is None:
            if not request.remote or not _net.is_loopback(request.remote):
                raise web.HTTPForbidden(
                    text=f"without FTRT_SECRET, replicas can be {verb}ed only from loopback"
                )
        elif not hmac.compare_digest(
            order.secret.strip().encode(), self._secret.encode(errors="surrogateescape")
        ):
            raise web.HTTPForbidden(text="that is not this job's FTRT_SECRET")
        return order

    async def _pass_on(self, send: Callable[..., PassedOn], order: _Order) -> PassedOn:
        arguments = self._lighthouse, order.replica_id, LIGHTHOUSE_TIMEOUT_S, order.process
        try:
            return await _in_thread(lambda: send(*arguments))
        except Refused as error:
            raise web.HTTPConflict(text=str(error)) from None
        except (OSError, ConfigError) as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None


def _require_own_page(request: web.Request) -> None:
    origin = request.headers.get("Origin")
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin" or (
        origin is not None and origin.partition("://")[2] != request.host
    ):
        raise web.HTTPForbidden(text="another site may not use this")


@functools.cache
def _read(name: str) -> bytes:
    return resources.files(__package__).joinpath(name).read_bytes()


async def _file(request: web.Request) -> web.Response:
    name, content_type = _FILES[request.path]
    return web.Response(body=_read(name), content_type=content_type, charset="utf-8")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
