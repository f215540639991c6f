"""Serves the page, and a session over each WebSocket that it opens.

The page sends 16-bit samples as binary messages, and {"temperature": T} as text. The server first sends a greeting.
For each reply it then sends a JSON message and the 16-bit stereo samples, with the user's on the left.
"""

import asyncio
import contextlib
import errno
import ipaddress
import json
import logging
import secrets
import socket
import time
from http import HTTPStatus
from importlib import resources
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pydantic
from websockets import CloseCode, ConnectionClosed, Request, Response
from websockets.asyncio.server import ServerConnection, serve

from unitjax.core.errors import UserError
from unitjax.core.files import JsonObject
from unitjax.serve.options import LiveTemperature, ServerOptions

if TYPE_CHECKING:
    from unitjax.serve.session import Reply, Talker

MAX_MESSAGE_BYTES = 2**16
STALL_SECONDS = 10.0  # for which a client may send nothing, or take nothing
MAX_BACKLOG_SECONDS = 0.4  # of audio that waits; beyond it the oldest is skipped

_PAGE = resources.files(__package__) / "page.html"
_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)

# A handshake that fails is the client's affair. An error of ours in a session is logged.
_library_log = logging.getLogger("unitjax.serve.websockets")
_library_log.setLevel(logging.ERROR)
_library_log.addFilter(lambda record: record.msg != "opening handshake failed")


class _Control(pydantic.BaseModel, extra="forbid"):
    temperature: LiveTemperature


def listen(options: ServerOptions) -> socket.socket:
    """Takes the port. This comes before loading a model, so that a port in use is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        return socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(
                f"Port {options.port} is in use. Choose another with --port, or --port=0 for any."
            ) from None
        raise UserError(f"Cannot listen on {options.host}: {error.strerror}.") from None


class Server:
    """Lets up to `sessions` pages talk to one model. `name` is what they call it."""

    def __init__(self, talker: "Talker", listener: socket.socket, name: str, sessions: int, temperature: float):
        self._talker, self._listener, self._name = talker, listener, name
        self._temperature, self.free = temperature, sessions
        host, port = listener.getsockname()[:2]
        self._token = None if _is_loopback(host) else secrets.token_urlsafe(16)
        shown = socket.gethostname() if ipaddress.ip_address(host).is_unspecified else host
        # A fragment is never sent, so the token stays out of the page's requests and of any Referer.
        self.url = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/{f'#{self._token}' if self._token else ''}"

    async def run(self) -> None:
        """Serves until it is cancelled."""
        async with serve(
            self._admit,
            sock=self._listener,
            process_request=self._route,
            max_size=MAX_MESSAGE_BYTES,
            compression=None,
            close_timeout=1,
            logger=_library_log,
        ):
            await asyncio.Future()

    def _route(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answers a request for the page, and lets a session's handshake go on."""
        path, _, _ = request.path.partition("?")
        if refusal := self._refusal(request, for_session=path == "/session"):
            return connection.respond(HTTPStatus.FORBIDDEN, f"{refusal}\n")
        if path == "/session":
            return None
        if path != "/":
            return connection.respond(HTTPStatus.NOT_FOUND, "There is no such page.\n")
        response = connection.respond(HTTPStatus.OK, _PAGE.read_text(encoding="utf-8"))
        del response.headers["Content-Type"]
        response.headers.update({"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": _PAGE_POLICY})
        return response

    def _refusal(self, request: Request, *, for_session: bool) -> str | None:
        host = ",".join(request.headers.get_all("Host"))
        # Another site can make its own name point to this machine, and its Origin then agrees with its Host.
        if not self._token and not _is_loopback(_host_name(host)):
            return "Open this page as localhost or 127.0.0.1."
        if any(origin not in (f"http://{host}", f"https://{host}") for origin in request.headers.get_all("Origin")):
            return "Only this server's own page may connect."
        given = _parameter(request, "token").encode(errors="replace")
        if for_session and self._token and not secrets.compare_digest(given, self._token.encode()):
            return "The token is missing or wrong."
        return None

    async def _admit(self, connection: ServerConnection) -> None:
        if not self.free:
            return await connection.close(CloseCode.TRY_AGAIN_LATER, "The server is full. Try again later.")
        self.free -= 1
        code, reason = CloseCode.NORMAL_CLOSURE, ""
        try:
            await _Conversation(connection, self._talker, self._temperature).run(self._name)
        except* UserError as errors:
            code, reason = CloseCode.INVALID_DATA, str(errors.exceptions[0])
        except* TimeoutError:
            code, reason = CloseCode.POLICY_VIOLATION, "The connection stalled."
        except* ConnectionClosed:
            pass
        finally:
            self.free += 1
        await connection.close(code, reason)


class _Conversation:
    """A session on a connection. One task receives audio while another answers it, so that a backlog can be seen."""

    def __init__(self, connection: ServerConnection, talker: "Talker", temperature: float):
        assert connection.request
        rate = _parameter(connection.request, "rate")
        self._rate = int(rate) if rate.isdecimal() and len(rate) < 9 else 0
        self._connection, self._talker, self._temperature = connection, talker, temperature
        self._waiting, self._arrived = np.zeros(0, np.int16), asyncio.Event()
        self._skipped = self._answered = 0.0  # seconds

    async def run(self, name: str) -> None:
        talker, seed = self._talker, secrets.randbits(31)
        self._session = await asyncio.to_thread(talker.session, self._rate, temperature=self._temperature, seed=seed)
        greeting = {
            "name": name,
            "speakers": talker.model.speakers,
            "speaks": talker.voice is not None,
            "rate": talker.rate,
            "frame_rate": talker.rate / talker.encoder.hop,
            "temperature": self._temperature,
            "record": talker.model.units.record_entry(),
        }
        await self._send(json.dumps(greeting))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._receive())
            tasks.create_task(self._answer())

    async def _receive(self) -> None:
        while True:
            message = await asyncio.wait_for(self._connection.recv(), STALL_SECONDS)
            if isinstance(message, str):
                try:
                    self._session.set_temperature(_Control.model_validate_json(message).temperature)
                except pydantic.ValidationError:
                    raise UserError('A text message is {"temperature": T}, with T from 0.1 to 2.') from None
                continue
            if len(message) % 2:
                raise UserError("Audio must be whole 16-bit samples.")
            waiting = np.concatenate([self._waiting, np.frombuffer(message, "<i2")])
            excess = max(len(waiting) - int(MAX_BACKLOG_SECONDS * self._rate), 0)
            self._waiting, self._skipped = waiting[excess:], self._skipped + excess / self._rate
            self._arrived.set()

    async def _answer(self) -> None:
        while await self._arrived.wait():
            self._arrived.clear()
            samples, self._waiting, skipped = self._waiting, self._waiting[:0], self._skipped
            started = time.perf_counter()
            reply = await asyncio.to_thread(self._session.push, samples)
            if frames := reply.speaking.shape[1]:
                work = (time.perf_counter() - started) / frames
                timing = {"time": self._answered + skipped, "skipped": skipped, "work": work}
                await self._send(json.dumps(self._describe(reply) | timing))
                stereo = np.stack([reply.heard, reply.samples], 1)
                await self._send((stereo * 2**15).round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes())
                self._answered += len(stereo) / self._talker.rate

    def _describe(self, reply: "Reply") -> JsonObject:
        """The reply's frames, with each speaker's chance of speaking in the next 0.6 s."""
        model = self._talker.model
        return {
            "units": {name: reply.units[name] for name in model.channels},
            "speaking": reply.speaking.tolist(),
            "next": reply.turns and [reply.turns[name]["now"].tolist() for name in model.speakers],
        }

    async def _send(self, message: str | bytes) -> None:
        await asyncio.wait_for(self._connection.send(message), STALL_SECONDS)


def _parameter(request: Request, name: str) -> str:
    return parse_qs(request.path.partition("?")[2]).get(name, [""])[0]


def _host_name(header: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(f"//{header}").hostname or ""
    return ""


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
