"""The admin listener of a server that cannot take records yet."""

from aiohttp import web

from sidecar.config.options import Config
from sidecar.net.runtime import Runtime
from sidecar.net.transport.http_server import HttpServer

REASONS = {
    "configuration": "the configuration is wrong, and relaying might leak what it should hide",
    "state_folder": "another server still has the state folder",
}
_METRICS = """\
# HELP sidecar_waiting Why the server takes no records yet.
# TYPE sidecar_waiting gauge
sidecar_waiting{{reason="{reason}"}} 1
# HELP sidecar_config_ok Whether the running configuration is what the files say.
# TYPE sidecar_config_ok gauge
sidecar_config_ok {config_ok:d}
"""


class WaitingListener:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._http = HttpServer(Runtime(config, None, None), "admin", self._handle)
        self.reason = "configuration"

    @property
    def explanation(self) -> str:
        return f"taking no records, so senders must buffer: {REASONS[self.reason]}"

    async def start(self) -> None:
        assert self._config.listen.admin
        await self._http.start(self._config.listen.admin.address)

    async def close(self) -> None:
        await self._http.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Only the log has the cause, which may quote the configuration."""
        if request.path == "/healthz":
            return web.Response(text="ok\n")
        if request.path == "/metrics":
            text = _METRICS.format(reason=self.reason, config_ok=self.reason != "configuration")
            return web.Response(body=text.encode(), headers={"Content-Type": "text/plain; version=0.0.4"})
        return web.Response(status=503, text=f"{self.explanation}; see the log\n")
