"""The server behind `watch`: on loopback, and only for whoever holds its token."""

import json
import math
import re
import secrets
import shlex
import socketserver
import sys
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from steadyrun.base import console
from steadyrun.control.send import send
from steadyrun.errors import BadInput, Error
from steadyrun.web import page
from steadyrun.web.curves import LAST_STEP, StepRange
from steadyrun.web.view import RunView, summaries

# Any port, as a tunnel may change it. It is the name that gives away DNS rebinding.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_BODY_LIMIT = 1 << 16
_MEGABYTES = 16  # of curves read for one request, so that a long run appears as it loads
_ANSWER_SECONDS = 300
_WRONG_TOKEN = (
    "This address is incomplete or out of date. "
    "Open the one that steadyrun watch printed: it is new at each start."
)


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, runs: Sequence[RunView], port: int = 0) -> None:
        self.runs = runs
        self.page = page.live_page()
        self.token = secrets.token_urlsafe(24)
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/?token={self.token}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exception(), ConnectionError):
            console.warn(f"Could not answer the page: {error!r}")


class _Refused(Exception):
    """Its arguments are the HTTP status and the reason."""


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        fields = dict(parse_qsl(query))
        try:
            self._admit(fields.get("token", ""))
            if (self.command, path) == ("GET", "/"):
                self._reply(HTTPStatus.OK, self.server.page.html, "text/html")
            else:
                self._reply_json(HTTPStatus.OK, self._answer(path, fields))
        except _Refused as refusal:
            self._reply_error(*refusal.args)
        except BadInput as error:
            self._reply_error(HTTPStatus.BAD_REQUEST, str(error))
        except Error as error:
            self._reply_error(HTTPStatus.CONFLICT, str(error))

    do_POST = do_GET

    def end_headers(self) -> None:
        policy = f"{self.server.page.policy}; frame-ancestors 'none'"
        self.send_header("Content-Security-Policy", policy)
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.send_header("Referrer-Policy", "same-origin")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        super().end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Silent: a request line holds the token, and whatever else its sender likes."""

    def _admit(self, token: str) -> None:
        host = self.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host):
            raise _Refused(HTTPStatus.FORBIDDEN, "Open this page as 127.0.0.1 or localhost.")
        if self.headers.get("Origin") not in (None, f"http://{host}"):
            raise _Refused(HTTPStatus.FORBIDDEN, "Requests from other sites are refused.")
        # Not a cookie, which a browser would also hand to every other server on this machine.
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            raise _Refused(HTTPStatus.FORBIDDEN, _WRONG_TOKEN)

    def _answer(self, path: str, fields: dict[str, str]) -> Any:
        runs = self.server.runs
        match self.command, path:
            case "GET", "/api/runs":
                return page.plain(summaries(runs, _MEGABYTES))
            case "GET", "/api/curves":
                return self._run(fields).curves(_window(fields))
            case "GET", "/api/sample":
                return page.plain(self._run(fields).sample(fields.get("name", "")))
            case "POST", "/api/command":
                return page.plain(_send(self._run(fields), self._body()))
        raise _Refused(HTTPStatus.NOT_FOUND, "There is no such route.")

    def _run(self, fields: dict[str, str]) -> RunView:
        for number, run in enumerate(self.server.runs):
            if fields.get("run", "0") == str(number):
                return run
        raise BadInput(f"Expected run to be from 0 to {len(self.server.runs) - 1}.")

    def _body(self) -> Any:
        if self.headers.get_content_type() != "application/json":
            raise _Refused(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Expected application/json.")
        try:
            if not 0 <= (length := int(self.headers.get("Content-Length", ""))) <= _BODY_LIMIT:
                raise _Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "The command is too long.")
            return json.loads(self.rfile.read(length))
        except (ValueError, RecursionError):
            raise BadInput("Expected JSON, with its Content-Length.") from None

    def _reply_error(self, status: HTTPStatus, message: str) -> None:
        message = console.printable(message)
        if self.path.partition("?")[0] == "/":  # a person reads this one
            self._reply(status, message.encode(), "text/plain")
        else:
            self._reply_json(status, {"error": message})

    def _reply_json(self, status: HTTPStatus, value: Any) -> None:
        self._reply(status, json.dumps(value, separators=(",", ":")).encode(), "application/json")

    def _reply(self, status: HTTPStatus, body: bytes, kind: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _window(fields: dict[str, str]) -> StepRange:
    try:
        first, last = float(fields.get("first", -math.inf)), float(fields.get("last", math.inf))
    except ValueError:
        first = last = math.nan
    if not first <= last:
        raise BadInput("Expected first and last to be steps, in that order.")
    bucket = fields.get("bucket", "1")
    if not (re.fullmatch("[0-9]{1,16}", bucket) and 1 <= int(bucket) <= LAST_STEP):
        raise BadInput("Expected bucket to be a number of steps.")
    return StepRange(first, last, bucket=int(bucket))


def _send(run: RunView, body: Any) -> dict[str, Any]:
    match body:
        case {"line": str(line)}:
            return _send(run, {"words": _split(line), "at": body.get("at")})
        case {"words": [str(command), *words]} if all(isinstance(word, str) for word in words):
            if (at := body.get("at")) is None or type(at) is int:
                answer = send(run.folder.name, command, *words, at=at, timeout=_ANSWER_SECONDS)
                return {"step": answer.step, "message": answer.message}
    raise BadInput('Expected {"words": [COMMAND, WORD...], "at": STEP or null}.')


def _split(line: str) -> list[str]:
    """Into words, as a shell would for `steadyrun send`."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise BadInput(f'{error}. Quote words as in a shell: sample "It\'s late".') from None
    if not words:
        raise BadInput("Type a command, such as set lr=1e-4.")
    return words
