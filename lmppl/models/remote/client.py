"""An HTTP client with bounded retries. The API key is sent only to its server, and redacted from messages."""

import os
import re
import socket
import ssl
import threading
import weakref
from contextlib import suppress
from typing import Any

from lmppl.errors import InputError, LmpplError, ModelError, redact_credentials
from lmppl.utils import retries

try:
    import httpx2 as httpx
except ImportError:  # older huggingface_hub releases depend on httpx instead
    import httpx  # type: ignore[no-redef]

API_KEY_VARIABLE = "LMPPL_API_KEY"
MAX_WAIT_SECONDS = 60  # caps the server's Retry-After header
TIMEOUT_SECONDS = 600
MAX_QUOTED_CHARS = 200  # of a server's text in an error message
# An escape sequence for one character in JSON, in a URL or in HTML.
_ESCAPE_PATTERN = r"\\{1,8}u[0-9a-fA-F]{4}|%(?:25)?[0-9a-fA-F]{2}|&#?\w{2,8};"


class RequestRejectedError(ModelError):
    """The server responded with an error status that a retry would not change."""


class HttpClient:
    def __init__(self, url: str) -> None:
        self.url, self._key = url.rstrip("/"), os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(
                f"{API_KEY_VARIABLE} contains a non-ASCII or unprintable character. Set it again."
            )
        self._closed = threading.Event()
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._sockets_lock = threading.Lock()
        # A proxy or a redirect would see the key, so neither is followed.
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(TIMEOUT_SECONDS, connect=10),
            trust_env=False,
            verify=ssl.create_default_context(),
        )

    def close(self) -> None:
        """Abort the requests of all threads, so that they return at once and the server drops them."""
        self._closed.set()
        self._shut_down_sockets()
        self._http.close()

    def request_json(
        self, path: str, body: dict[str, Any] | None = None, retry_count: int | None = None
    ) -> Any:
        """POST `body`, or GET if there is none, and return the parsed JSON response."""
        for delay_seconds in (*retries.RETRY_SECONDS[:retry_count], None):
            try:
                response = self._http.request(
                    "POST" if body else "GET",
                    f"{self.url}/{path}",
                    json=body,
                    extensions={"trace": self._record_socket},
                )
                if response.status_code not in retries.RETRYABLE_STATUS_CODES:
                    return self._parse_response(response)
                cause = self._describe_response(response)
                retry_after = response.headers.get("Retry-After", "")
            except httpx.RequestError as error:
                cause, retry_after = self.quote_text(str(error)) or type(error).__name__, ""
            if delay_seconds is None or self._closed.wait(
                min(int(retry_after), MAX_WAIT_SECONDS) if retry_after.isdecimal() else delay_seconds
            ):
                break
        raise LmpplError(
            f"{self.url} is unavailable ({cause}). Check the server; with -o, a new run resumes."
        )

    def quote_text(self, text: str) -> str:
        """Return a server's `text` for an error message: on one line, truncated, and without the API key."""
        if self._key:
            text = re.sub(_build_key_pattern(self._key), "***", text)
        return redact_credentials(" ".join(text.split())[:MAX_QUOTED_CHARS])

    def _record_socket(self, event_name: str, event: dict[str, Any]) -> None:
        """Record the socket of each new connection. This is a callback of httpx's `trace` extension."""
        if event_name in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            with self._sockets_lock:
                self._sockets.add(event["return_value"].get_extra_info("socket"))
            if self._closed.is_set():
                self._shut_down_sockets()

    def _shut_down_sockets(self) -> None:
        """Wake the threads that are blocked in `recv`, which closing their sockets would not do."""
        with self._sockets_lock:
            for connection in self._sockets:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _parse_response(self, response: Any) -> Any:
        if response.status_code in (401, 403):
            raise RequestRejectedError(
                f"{self.url} rejected the request ({response.status_code}). Set {API_KEY_VARIABLE} to its key."
            )
        if response.status_code != 200:
            raise RequestRejectedError(
                f"{self.url} rejected the request ({self._describe_response(response)}). "
                "Check the URL and --window."
            )
        try:
            return response.json()
        except ValueError:
            raise ModelError(
                f"{self.url} did not return JSON. Pass the API base URL, which usually ends in /v1."
            ) from None

    def _describe_response(self, response: Any) -> str:
        return f"{response.status_code} {self.quote_text(response.text)}".strip()


def _build_key_pattern(key: str) -> str:
    """Return a regex that matches `key`, also if any of its characters are escaped."""
    return "".join(rf"(?:{_ESCAPE_PATTERN}|\\{{0,8}}{re.escape(char)})" for char in key)
