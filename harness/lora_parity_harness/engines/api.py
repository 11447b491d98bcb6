"""Requests to an OpenAI-compatible server."""

from __future__ import annotations

import http.client
import json
import time
import urllib.error
import urllib.request
from typing import Any

#: Seconds before each further try, unless the server asks for another pause.
PAUSES = (1, 2, 4, 8)
LONGEST_PAUSE = 60
#: The orchestrator's own timeout is what ends a silent server.
TIMEOUT = 24 * 3600


class Rejected(Exception):
    """The server is up, and will not do this."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the key to another address."""

    def redirect_request(self, *_args: Any, **_kwargs: Any) -> None:
        return None


class Api:
    def __init__(self, url: str, key: str = "") -> None:
        self.root = url.rstrip("/").removesuffix("/v1")
        self._key = key
        self._opener = urllib.request.build_opener(_NoRedirects)

    def call(self, route: str, body: dict[str, Any] | None = None, *, patient: bool = True) -> Any:
        """A POST if there is a body. A busy or failing server, or a lost connection, is tried again."""
        headers = {
            "Content-Type": "application/json",
            **({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        }
        request = urllib.request.Request(
            self.root + route, None if body is None else json.dumps(body).encode(), headers
        )
        for pause in (*(PAUSES if patient else ()), None):
            try:
                with self._opener.open(request, timeout=TIMEOUT) as response:
                    return _content(response.read())
            except urllib.error.HTTPError as error:
                problem, asked = self._rejection(error), error.headers.get("Retry-After", "")
                if error.code in (401, 403):
                    raise PermissionError(
                        f"the server turns the key down ({problem}); see `api_key_variable`"
                    ) from None
                if error.code != 429 and (error.code < 500 or error.code == 501):
                    raise problem from None
                failure, pause = str(problem), pause and (min(int(asked), LONGEST_PAUSE) if asked.isdigit() else pause)
            except (OSError, http.client.HTTPException) as error:
                failure = str(getattr(error, "reason", error))
            if pause is None:
                break
            time.sleep(pause)
        raise ConnectionError(f"{route} gives no answer: {failure}")

    def _rejection(self, error: urllib.error.HTTPError) -> Rejected:
        content = _content(error.read())
        for key in ("error", "message", "error_message", "detail"):
            content = content.get(key) or content if isinstance(content, dict) else content
        # Some servers quote the key that they were sent.
        return Rejected(error.code, str(content).replace(self._key or "\0", "<key>")[:300])


def _content(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        return data.decode("utf-8", "replace")
