"""Running rendered containers as processes, doing by hand what a kubelet would.

Mount paths move into a folder, and the usual ports move to free ones. Nothing else in the manifests is changed.
"""

import base64
import http.client
import json
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

from tests.deploy.charts import container, pod_template
from tests.support.programs import eventually, free_port

POD_ADDRESS = "127.0.0.2"  # like a pod's address, it does not reach a listener that is bound to 127.0.0.1
_PORTS = re.compile(r"\b(2020|8080|4317|4318|4319|4327|4328|6000|6001|8686|9464|24224|24225|50051)\b")


def _projected(source, maps):
    """The files that one ConfigMap gives. Only an optional one may be missing, or lack a key."""
    is_optional = source.get("optional")
    data = maps.get(source["name"], {}) if is_optional else maps[source["name"]]
    items = source.get("items") or [{"key": key, "path": key} for key in data]
    return {item["path"]: data[item["key"]] for item in items if item["key"] in data or not is_optional}


class Pod:
    def __init__(self, objects, folder, image, name="dedup-sidecar", secrets=None, ports=()):
        """`secrets` has the keys of each Secret that is not among the objects. `ports` says where some ports move."""
        self.folder, self._image, self._secrets = folder, image, dict(secrets or {})
        for item in (item for item in objects if item["kind"] == "Secret"):
            keys = {key: base64.b64decode(value).decode() for key, value in item.get("data", {}).items()}
            self._secrets[item["metadata"]["name"]] = keys
        self.ports = defaultdict(free_port, ports)
        self.objects = objects = self._moved(objects)
        self.spec, self.container = pod_template(objects, name)["spec"], container(objects, name)
        self.process = None
        self._mounts = {mount["mountPath"]: mount["name"] for mount in self.container["volumeMounts"]}
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for claim in (claim for item in objects for claim in item.get("spec", {}).get("volumeClaimTemplates", [])):
            volumes[claim["metadata"]["name"]] = {}
        self._volumes = {name: volumes[name] for name in self._mounts.values()}
        for name, volume in self._volumes.items():
            (folder / name).mkdir()
            self._prepare(folder / name, volume)
        self.update(objects)

    def _moved(self, objects):
        return json.loads(_PORTS.sub(lambda port: str(self.ports[int(port[0])]), json.dumps(objects)))

    def _prepare(self, path, volume):
        """A claim is writable through `fsGroup` alone, and a host's folder only by root."""
        group = self.spec.get("securityContext", {}).get("fsGroup")
        if "emptyDir" in volume:
            path.chmod(0o777)
        elif group and os.getuid() == 0 and (not volume or "persistentVolumeClaim" in volume):
            os.chown(path, 0, group)
            path.chmod(0o2775)

    def path(self, text):
        """`text`, with the container's mount paths as they are here."""
        paths = "|".join(re.escape(path) for path in self._mounts if path != "/tmp")
        return re.sub(rf"(?<![\w/])({paths})(?![\w-])", lambda path: f"{self.folder}/{self._mounts[path[0]]}", text)

    def update(self, objects):
        """Fill the volumes as the kubelet does: a new hidden folder, and one link that is swapped."""
        maps = {item["metadata"]["name"]: item["data"] for item in self._moved(objects) if item["kind"] == "ConfigMap"}
        for name, volume in self._volumes.items():
            files, root = {}, self.folder / name
            for source in volume.get("projected", {"sources": [volume]})["sources"]:
                files |= _projected(source["configMap"], maps) if "configMap" in source else {}
                files |= self._secrets[source["secret"]["secretName"]] if "secret" in source else {}
            if files:
                (version := root / f"..{os.urandom(4).hex()}").mkdir()
                for key, text in files.items():
                    (version / key).write_text(self.path(text))
                    if not (root / key).is_symlink():
                        (root / key).symlink_to(Path("..data", key))
                (root / "..next").symlink_to(version.name)
                (root / "..next").replace(root / "..data")

    def _options(self, spec, command, more_variables):
        variables = dict(more_variables)
        for source in spec.get("envFrom", []):
            if source["secretRef"]["name"] in self._secrets or not source["secretRef"].get("optional"):
                variables |= self._secrets[source["secretRef"]["name"]]
        for variable in spec.get("env", []):
            secret = variable.get("valueFrom", {}).get("secretKeyRef")
            if secret and secret.get("optional") and secret["name"] not in self._secrets:
                continue
            value = self._secrets[secret["name"]][secret["key"]] if secret else self.path(variable["value"])
            variables[variable["name"]] = value
        expanded = [
            re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", self.path(word))
            for word in command
        ]
        security = spec["securityContext"]
        user = {"user": security["runAsUser"], "group": security.get("runAsGroup", 0), "extra_groups": []}
        options = {"args": expanded, "env": self._image | variables, "cwd": "/", "text": True}
        return options | (user if os.getuid() == 0 else {})

    def run(self, *command, **variables):
        """As `kubectl exec` would; with no command, the container's own."""
        command = command or [*self.container["command"], *self.container.get("args", [])]
        return subprocess.run(**self._options(self.container, command, variables), capture_output=True)

    def start(self):
        for first in self.spec.get("initContainers", []):
            if "restartPolicy" not in first and os.getuid() == 0:
                subprocess.run(**self._options(first, first["command"], {}), check=True)
        with (self.folder / "log").open("a") as log:
            options = self._options(self.container, self.container["command"] + self.container.get("args", []), {})
            self.process = subprocess.Popen(**options, stdout=log, stderr=log)
        probe = "startupProbe" if "startupProbe" in self.container else "livenessProbe"
        eventually(lambda: self.process.poll() is not None or self.probe(probe) == 200, 90)
        assert self.process.poll() is None, self.log
        return self

    def probe(self, name):
        request = self.container[name]["httpGet"]
        port = next(port["containerPort"] for port in self.container["ports"] if port["name"] == request["port"])
        connection = http.client.HTTPConnection(POD_ADDRESS, port, timeout=30)
        try:
            connection.request("GET", request["path"])
            return connection.getresponse().status
        except ConnectionRefusedError:
            return None
        finally:
            connection.close()

    def pre_stop(self):
        return self.run(*self.container["lifecycle"]["preStop"]["exec"]["command"])

    def terminate(self):
        self.process.terminate()
        return self.process.wait(self.spec["terminationGracePeriodSeconds"])

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()
