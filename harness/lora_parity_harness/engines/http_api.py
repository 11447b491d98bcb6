"""Calls a server's JSON routes. It uses only the standard library, as an engine's environment may have no other."""

from __future__ import annotations

import http.client
import json
import time
import urllib.error
import urllib.request
from typing import Any

#: The seconds before each further try, unless the server asks for another pause.
PAUSES = (1, 2, 4, 8)
LONGEST_PAUSE = 60
#: The orchestrator's timeout, and not this one, is what ends a silent server.
TIMEOUT = 24 * 3600
#: Servers put an error's message under one of these keys, or under one within another.
MESSAGE_KEYS = ("error", "message", "error_message", "detail")


class Rejected(Exception):
    """The server is up, and will not do this."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status = status


class _TemporaryFailure(Exception):
    """The server is busy, failing or out of reach, so a later try may succeed."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        #: The seconds that the server asks for before the next try, if it does.
        self.pause = min(int(retry_after), LONGEST_PAUSE) if retry_after.isdigit() else None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Follows no redirect, since that would take the key to another address."""

    def redirect_request(self, *_args: Any, **_kwargs: Any) -> None:
        return None


class Api:
    """The routes of one server. Its `url` may end in `/v1`."""

    def __init__(self, url: str, key: str = "", timeout: float = TIMEOUT) -> None:
        self.root = url.rstrip("/").removesuffix("/v1")
        self._key = key
        self._timeout = timeout
        self._opener = urllib.request.build_opener(_NoRedirects)

    def call(self, route: str, body: dict[str, Any] | None = None, *, patient: bool = True) -> Any:
        """Returns a route's reply. It sends a POST if there is a body, and otherwise a GET.

        If it is `patient`, it tries again after a lost connection, and when the server is busy or failing.
        """
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.root + route, data, headers)

        pauses = list(PAUSES) if patient else []
        while True:
            try:
                return self._send(request)
            except _TemporaryFailure as failure:
                if not pauses:
                    raise ConnectionError(f"{route} gives no answer: {failure}") from None
                usual_pause = pauses.pop(0)
                time.sleep(usual_pause if failure.pause is None else failure.pause)

    def _send(self, request: urllib.request.Request) -> Any:
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                return _json_or_text(response.read())
        except urllib.error.HTTPError as error:
            raise self._meaning_of(error) from None
        except (OSError, http.client.HTTPException) as error:
            raise _TemporaryFailure(str(getattr(error, "reason", error))) from None

    def _meaning_of(self, error: urllib.error.HTTPError) -> Exception:
        """Returns the exception for a reply whose status is not a success."""
        rejection = Rejected(error.code, self._message_in(error))
        if error.code in (401, 403):
            return PermissionError(f"the server turns the key down ({rejection}); see `api_key_variable`")
        # 429 says that the server is busy, and 501 that it will never do this.
        if error.code == 429 or (error.code >= 500 and error.code != 501):
            return _TemporaryFailure(str(rejection), error.headers.get("Retry-After", ""))
        return rejection

    def _message_in(self, error: urllib.error.HTTPError) -> str:
        content = _json_or_text(error.read())
        for key in MESSAGE_KEYS:
            if isinstance(content, dict) and content.get(key):
                content = content[key]
        # Some servers quote the key that they were sent.
        message = str(content).replace(self._key, "<key>") if self._key else str(content)
        return message[:300]


def _json_or_text(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        return data.decode("utf-8", "replace")
