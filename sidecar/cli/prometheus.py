"""Asks Prometheus for the value of a query at one time."""

import base64
import http.client
import os
import ssl
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import msgspec

from sidecar.errors import SidecarError

_TIMEOUT_SECONDS = 150  # By default, Prometheus gives up on a query after two minutes.


class Series(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, float] = (0, 0)  # a time in seconds, and a number
    values: list[tuple[float, float]] = []  # those of a range


class _Data(msgspec.Struct):
    result: list[Series]


class _Answer(msgspec.Struct):
    data: _Data
    warnings: list[str] = []


class _Refusal(msgspec.Struct):
    error: str


class Prometheus:
    def __init__(self, url: str, ca: Path | None, cert: Path | None, key: Path | None) -> None:
        """`self.url` has no password in it, so messages may show it."""
        try:
            parts = urllib.parse.urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
                raise ValueError
        except ValueError:
            raise SidecarError("--prometheus must look like http://prometheus:9090") from None
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self.warnings: set[str] = set()  # such as that a store did not answer
        token = os.environ.get("PROMETHEUS_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise SidecarError("PROMETHEUS_TOKEN has a character that a token cannot have")
        self._authorization = token and f"Bearer {token}"
        if parts.username is not None:
            secret = urllib.parse.unquote_to_bytes(os.fsencode(f"{parts.username}:{parts.password or ''}"))
            self._authorization = f"Basic {base64.b64encode(secret).decode()}"
        if key and not cert:
            raise SidecarError("--key needs --cert")
        try:
            self._tls = ssl.create_default_context(cafile=ca)
            if cert:
                self._tls.load_cert_chain(cert, key, password="")
        except OSError:
            raise SidecarError("--ca, --cert and --key must be PEM files, and the key not encrypted") from None

    def query(self, expression: str, at_ms: int) -> list[Series]:
        arguments = urllib.parse.urlencode({"query": os.fsencode(expression), "time": f"{at_ms / 1000:.3f}"})
        request = urllib.request.Request(f"{self.url}/api/v1/query?{arguments}")
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS, context=self._tls) as response:
                answer = msgspec.json.decode(response.read(), type=_Answer, strict=False)
        except urllib.error.HTTPError as error:
            raise SidecarError(f"{self.url} answered HTTP {error.code}{_reason(error)}") from None
        except OSError as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            raise SidecarError(f"cannot reach {self.url}: {getattr(cause, 'strerror', None) or cause}") from None
        except (http.client.HTTPException, ValueError, RecursionError):
            raise SidecarError(f"{self.url} does not answer as Prometheus does") from None
        self.warnings.update(answer.warnings)
        return answer.data.result


def _reason(error: urllib.error.HTTPError) -> str:
    if error.code in (401, 403):
        return "; put a user and password in the URL, or a token in PROMETHEUS_TOKEN"
    try:
        return ": " + msgspec.json.decode(error.read(1 << 16), type=_Refusal).error[:300]
    except (OSError, http.client.HTTPException, ValueError, RecursionError):
        return "; give the URL of Prometheus itself, without /graph or /api" * (error.code == 404)
