"""Tells whether a line continues the stack trace, or other multi-line event, that the line before it belongs to."""

import re

# What the lines so far have been.
PLAIN, ERROR, TRACE, PYTHON, PYTHON_ENDED, PYTHON_CHAINED, GO = range(7)

_INDENTED = (b"\t", b"  ", b" at ", b"Caused by: ", b"[signal ", b"PC=0x", b" ---> ", b"--- End of ")
_PYTHON_CHAINS = (b"During handling of the above", b"The above exception was")
_EXCEPTION = re.compile(rb"(?:Exception in thread |[0-9A-Za-z_.$]*(?:Exception|Error|Throwable)(?::|\Z))")
_GO_FRAME = re.compile(rb"created by |exit status |\.\.\.|[^ ]+ +0x|[^ ][^ (]*+\(.*\)\Z", re.DOTALL)
_FUNCTION = re.compile(rb"(?=.*\.)[a-z][0-9A-Za-z_./*()-]*")  # as zap prints it above each frame


def follow(state: int, message: bytes | None, is_error: bool) -> tuple[bool, int]:
    """Whether the line continues an event in this state, and the state after it."""
    alone = False, ERROR if is_error else PLAIN
    if message is None:
        return alone
    if not (message := message.rstrip(b"\r\n")) and state == PLAIN:
        return alone
    if not message or message.startswith(_INDENTED):
        return True, max(state, TRACE)
    if message.startswith(b"Traceback (most recent call last)"):
        return state in (ERROR, PYTHON_CHAINED), PYTHON
    if state == PYTHON:  # the exception comes last
        return True, PYTHON_ENDED
    if state == PYTHON_ENDED and message.startswith(_PYTHON_CHAINS):
        return True, PYTHON_CHAINED
    if message.startswith((b"goroutine ", b"runtime stack")) and message.endswith(b":"):
        return state in (ERROR, TRACE, GO), GO
    if state == GO and _GO_FRAME.match(message):
        return True, GO
    if state in (ERROR, TRACE) and _FUNCTION.fullmatch(message):
        return True, TRACE
    return (state == ERROR, TRACE) if _EXCEPTION.match(message) else alone
