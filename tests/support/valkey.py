"""Real `valkey-server` processes on loopback."""

import subprocess

from tests.support.programs import eventually, free_port, listening, require


class Valkey:
    def __init__(self, folder, *options, tls=None, password=None):
        """`tls` has the paths of a "ca", a "cert" and a "key"."""
        folder.mkdir(parents=True, exist_ok=True)
        self.port, self.process, self._folder = free_port(), None, folder
        self.url = f"{'rediss' if tls else 'redis'}://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self._command = [require("valkey-server"), "--bind", "127.0.0.1", "--save", "", *options]
        self._command += ["--port", 0 if tls else self.port]
        self._client = [require("valkey-cli"), "-h", "127.0.0.1", "-p", self.port]
        if tls:
            self._command += ["--tls-port", self.port, "--tls-auth-clients", "no", "--tls-ca-cert-file", tls["ca"]]
            self._command += ["--tls-cert-file", tls["cert"], "--tls-key-file", tls["key"]]
            self._client += ["--tls", "--cacert", tls["ca"]]
        if password:
            self._command += ["--requirepass", password]
            self._client += ["-a", password]

    def start(self):
        self.process = subprocess.Popen(list(map(str, self._command)), cwd=self._folder, stdout=subprocess.DEVNULL)
        eventually(lambda: self.process.poll() is not None or listening(self.port))
        assert self.process.poll() is None, self._command
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, *words):
        command = [*self._client, *words]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout.strip()


def join(nodes, bus_ports):
    """Make one cluster of nodes that were started with `--cluster-enabled yes`."""
    share = -(-16384 // len(nodes))
    for index, node in enumerate(nodes):
        node.ask("cluster", "addslotsrange", index * share, min((index + 1) * share, 16384) - 1)
        node.ask("cluster", "set-config-epoch", index + 1)
    for node in nodes[1:]:
        node.ask("cluster", "meet", "127.0.0.1", nodes[0].port, bus_ports[0])
    eventually(lambda: all("cluster_state:ok" in node.ask("cluster", "info") for node in nodes), 60)
