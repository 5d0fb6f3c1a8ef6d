"""The answers to an OTLP export, over gRPC and over HTTP, and each in the other's terms.

A translation keeps what the sender must do: OTLP says which answers are retried, and one that is stays one that is.
"""

import contextlib
import email.utils
import json
import math
from datetime import UTC, datetime
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from sidecar.peers import otlp_pb2

JSON, PROTOBUF = "application/json", "application/x-protobuf"
PROTOBUF_TYPES = (PROTOBUF, "application/protobuf")
DETAILS_KEY = "grpc-status-details-bin"
_RETRY_INFO = b"type.googleapis.com/google.rpc.RetryInfo"
_MESSAGE_BYTES = 1000  # gRPC clients refuse large trailers, with a code of their own
_LONGEST_WAIT_SECONDS = 2**31 - 1
_RETRIED_STATUSES = (429, 502, 503, 504)
# gRPC's codes in the order of their numbers, each with its HTTP status.
_STATUSES = {
    "OK": 200,
    "CANCELLED": 503,
    "UNKNOWN": 500,
    "INVALID_ARGUMENT": 400,
    "DEADLINE_EXCEEDED": 504,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "PERMISSION_DENIED": 403,
    "RESOURCE_EXHAUSTED": 500,  # with a RetryInfo it is retried, and is 429
    "FAILED_PRECONDITION": 400,
    "ABORTED": 503,
    "OUT_OF_RANGE": 503,
    "UNIMPLEMENTED": 404,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DATA_LOSS": 503,
    "UNAUTHENTICATED": 401,
}
_CODES = {
    **dict.fromkeys((400, 413, 422), "INVALID_ARGUMENT"),
    **dict.fromkeys((404, 405, 415, 501), "UNIMPLEMENTED"),
    **dict.fromkeys((429, 502, 503), "UNAVAILABLE"),
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    500: "INTERNAL",
    504: "DEADLINE_EXCEEDED",
}


def _status(data: bytes) -> otlp_pb2.Status:
    try:
        return otlp_pb2.Status.FromString(data)
    except DecodeError:
        return otlp_pb2.Status()


def _json_object(data: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(data), dict):
            return value
    return {}


def _shortened(message: bytes) -> str:
    return message[:_MESSAGE_BYTES].decode(errors="ignore").strip()


class GrpcAnswer(NamedTuple):
    code: str  # its name
    message: str = ""
    body: bytes = b""  # the response if the code is OK, and otherwise the Status in the trailers, if there is one

    @property
    def retry_after_seconds(self) -> float | None:
        with contextlib.suppress(DecodeError):
            for detail in _status(self.body).details:
                if detail.type_url.endswith(b"/google.rpc.RetryInfo"):
                    delay = otlp_pb2.RetryInfo.FromString(detail.value).retry_delay
                    return max(delay.seconds + delay.nanos / 1e9, 0)
        return None

    @property
    def is_too_large(self) -> bool:
        return self.code == "RESOURCE_EXHAUSTED" and "larger than max" in self.message

    def for_grpc(self) -> "GrpcAnswer":
        return self

    def for_http(self) -> "HttpAnswer":
        if self.code == "OK":
            return HttpAnswer(200, PROTOBUF, self.body)
        status, wait_seconds = 413 if self.is_too_large else _STATUSES[self.code], self.retry_after_seconds
        if self.code == "RESOURCE_EXHAUSTED" and wait_seconds is not None:
            status = 429
        retry_after = "" if wait_seconds is None else str(math.ceil(wait_seconds))
        return HttpAnswer(status, PROTOBUF, self.with_details(_status(self.body)).body, retry_after)

    def with_details(self, status: otlp_pb2.Status) -> "GrpcAnswer":
        """Clients check that the Status agrees with the call's own code and message."""
        status.code, status.message = list(_STATUSES).index(self.code), self.message.encode(errors="replace")
        return self._replace(body=status.SerializeToString())


class HttpAnswer(NamedTuple):
    status: int
    content_type: str
    body: bytes
    retry_after: str = ""  # the header

    @classmethod
    def of(cls, content_type: str, status: int, message: str = "", retry_after: str = "") -> "HttpAnswer":
        if content_type == JSON:
            body = json.dumps({"message": message} if message else {}).encode()
        else:
            body = otlp_pb2.Status(message=message.encode(errors="replace")).SerializeToString()
        return cls(status, content_type, body, retry_after)

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_retried(self) -> bool:
        return self.status in _RETRIED_STATUSES

    @property
    def retry_after_seconds(self) -> float | None:
        """The header holds a number of seconds, or a date."""
        if not (self.retry_after.isascii() and self.retry_after.isprintable()):
            return None
        if self.retry_after.isdigit():
            return min(float(self.retry_after), _LONGEST_WAIT_SECONDS)
        try:
            date = email.utils.parsedate_to_datetime(self.retry_after)
            return max((date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds(), 0)
        except (ValueError, OverflowError):
            return None

    @property
    def message(self) -> str:
        """Why it failed. A proxy in front of the next hop says that in text."""
        if self.content_type in PROTOBUF_TYPES:
            return _shortened(_status(self.body).message)
        if self.content_type == "application/octet-stream":  # as Loki labels its Status
            return _shortened(_status(self.body).message or self.body)
        message = _json_object(self.body).get("message")
        return _shortened(message.encode(errors="replace") if isinstance(message, str) else self.body)

    def for_http(self) -> "HttpAnswer":
        return self

    def for_grpc(self) -> GrpcAnswer:
        if self.is_success:
            return GrpcAnswer("OK", body=self._response())
        code, status = _CODES.get(self.status, "UNKNOWN"), otlp_pb2.Status()
        if self.is_retried and (wait_seconds := self.retry_after_seconds) is not None:
            code = "RESOURCE_EXHAUSTED" if self.status == 429 else code  # without a RetryInfo, that is not retried
            info = otlp_pb2.RetryInfo(retry_delay=otlp_pb2.RetryInfo.Delay(seconds=math.ceil(wait_seconds)))
            status.details.add(type_url=_RETRY_INFO, value=info.SerializeToString())
        return GrpcAnswer(code, self.message or f"the next hop answered HTTP {self.status}").with_details(status)

    def _response(self) -> bytes:
        """As protobuf. Some next hops answer in JSON or text whatever they were sent, which would fail a gRPC call."""
        with contextlib.suppress(DecodeError, ValueError, TypeError, KeyError, AttributeError, OverflowError):
            if self.content_type in PROTOBUF_TYPES:
                otlp_pb2.ExportAnswer.FromString(self.body)
                return self.body
            partial = _json_object(self.body)["partialSuccess"]
            rejected = int(partial.get("rejectedDataPoints") or partial.get("rejectedSpans") or 0)
            message = (partial.get("errorMessage") or "").encode(errors="replace")
            success = otlp_pb2.ExportAnswer.Partial(rejected_log_records=rejected, error_message=message)
            return otlp_pb2.ExportAnswer(partial_success=success).SerializeToString()
        return b""


Answer = GrpcAnswer | HttpAnswer
