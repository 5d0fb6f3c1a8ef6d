"""A cluster with no container engine: the control plane on loopback, and one node in QEMU under software emulation.

The node has no way out. It reaches only the API server. Its images come on a disk, and its DNS names on its console.
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import threading
from pathlib import Path

import trustme

from tests.e2e.cluster import wait_for
from tests.e2e.images import BASES, BUD, PAUSE, REPOSITORY, Failure, container, run
from tests.support.programs import free_port

QEMU = "qemu-system-x86_64"
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy")
PROGRAMS += (QEMU, "mke2fs", "socat")
API_ADDRESS, NODE_ADDRESS = "10.0.2.100", "10.0.2.15"  # as the node sees them
API_NAMES = "127.0.0.1", API_ADDRESS, "10.96.0.1", "kubernetes.default.svc"  # pods use the last two
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 net.ifnames=0 apparmor=0 tsc=reliable"
# These are for speed. With random addresses, QEMU would translate a program's code anew for each process.
KERNEL_OPTIONS += " norandmaps mitigations=off init_on_alloc=0 audit=0 transparent_hugepage=never"
# Importing takes minutes, so containerd's disk is kept, and the next run imports only the layers that have changed.
IMPORTED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dedup-sidecar/e2e-containerd"


def _make_disk(path, *options):
    run("mke2fs", "-qF", "-t", "ext4", "-O", "^has_journal,^metadata_csum", *options, path, "12G")
    return path


def _machine(*drives):
    options = ["-accel", "tcg", "-cpu", "Nehalem", "-smp", "1", "-m", "4G", "-no-reboot"]
    options += ["-nodefaults", "-display", "none", "-serial", "stdio"]
    options += ["-kernel", "vmlinuz", "-initrd", "initramfs", "-append", KERNEL_OPTIONS]
    for drive in "disk,snapshot=on", *drives:
        options += ["-drive", f"file={drive},format=raw,if=virtio,cache=unsafe"]
    return options


class Node(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.kubeconfig = folder, folder / "kubeconfig"
        self._api_port, self._kubelet_port = free_port(), free_port()
        self._token, self._processes = secrets.token_hex(), {}

    def start(self, images):
        """Returns when the node is ready, and has the images of that OCI layout."""
        self._write_credentials()
        self._write_disk()
        self._import(images)
        self._start_control_plane()
        self._boot()
        self._wait("the node", lambda: " Ready " in self._kubectl("get", "nodes"))
        self._start_dns()

    def _kubectl(self, *arguments):
        command = ["kubectl", "--kubeconfig", self.kubeconfig, *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def _wait(self, what, condition):
        def stopped():
            return [name for name, process in self._processes.items() if process.poll() is not None]

        wait_for(what, lambda: stopped() or condition())
        if stopped():
            raise Failure(f"{stopped()[0]} has stopped; its log says why")

    def _spawn(self, program, *arguments, name=None):
        name = name or program
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [program, *arguments], cwd=self.folder, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0
            )
        self._processes[name] = self.enter_context(process)
        self.callback(process.kill)

    def _config_for(self, address, authority):
        place = {"server": f"https://{address}:{self._api_port}", "certificate-authority": str(authority)}
        return {
            "clusters": [{"name": "e2e", "cluster": place}],
            "users": [{"name": "e2e", "user": {"token": self._token}}],
            "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": "e2e"}}],
            "current-context": "e2e",
        }

    def _write_credentials(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.folder / "ca.pem")
        authority.private_key_pem.write_to_path(self.folder / "accounts.pem")
        issued = authority.issue_cert(*API_NAMES, common_name="api")
        issued.private_key_and_cert_chain_pem.write_to_path(self.folder / "api.pem")
        (self.folder / "tokens.csv").write_text(f"{self._token},e2e,e2e,system:masters\n")
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(self._config_for("127.0.0.1", self.folder / "ca.pem")))

    def _files(self):
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "port": self._kubelet_port,
            "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/ca.pem"}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "clusterDNS": [NODE_ADDRESS],
            "clusterDomain": "cluster.local",
            "runtimeRequestTimeout": "10m",
            "syncFrequency": "15s",  # how soon a pod sees a changed ConfigMap
            "localStorageCapacityIsolation": False,  # these two save the time that measuring disks takes
            "volumeStatsAggPeriod": "1h",
        }
        addresses = {"type": "host-local", "subnet": "10.244.0.0/24"}
        bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": addresses}
        return {
            "etc/kubernetes/ca.pem": (self.folder / "ca.pem").read_text(),
            "etc/kubernetes/kubeconfig": json.dumps(self._config_for(API_ADDRESS, "/etc/kubernetes/ca.pem")),
            "etc/kubernetes/kubelet.json": json.dumps(kubelet),
            "etc/cni/net.d/pods.conflist": json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}),
            "etc/containerd/config.toml": f"""
                version = 2
                [plugins."io.containerd.grpc.v1.cri"]
                sandbox_image = "{PAUSE}"
                disable_apparmor = true
                cni.bin_dir = "/usr/lib/cni"
            """,
        }

    def _write_disk(self):
        base, image = next(name for name in BASES if "python" in name), f"{REPOSITORY}:node"
        run(*BUD, "--build-arg", f"BASE={base}", "--tag", image, Path(__file__).parent / "guest")
        with container(image) as (_, root):
            for program in "kubelet", "kube-proxy":
                shutil.copy(shutil.which(program), root / "usr/local/bin")
            for path, text in self._files().items():
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_text(text)
            for name in "vmlinuz", "initramfs":
                shutil.copy(root / "boot" / name, self.folder)
            self.callback(_make_disk(self.folder / "disk", "-d", root).unlink)

    def _start_control_plane(self):
        client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        etcd = ["--data-dir=etcd", f"--listen-client-urls={client}", f"--advertise-client-urls={client}"]
        etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        self._spawn("etcd", *etcd, f"--initial-cluster=default={peer}", "--unsafe-no-fsync")
        api = [f"--etcd-servers={client}", f"--secure-port={self._api_port}", "--bind-address=127.0.0.1"]
        api += [f"--advertise-address={API_ADDRESS}", "--service-cluster-ip-range=10.96.0.0/24"]
        api += ["--tls-cert-file=api.pem", "--tls-private-key-file=api.pem", "--token-auth-file=tokens.csv"]
        api += ["--service-account-key-file=accounts.pem", "--service-account-signing-key-file=accounts.pem"]
        api += ["--service-account-issuer=e2e", "--authorization-mode=RBAC"]
        api += ["--kubelet-client-certificate=api.pem", "--kubelet-client-key=api.pem"]
        self._spawn("kube-apiserver", *api, "--kubelet-preferred-address-types=Hostname")
        self._wait("the API server", lambda: self._kubectl("get", "--raw=/readyz") == "ok")
        common = ["--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false"]
        self._spawn("kube-scheduler", *common)
        manager = ["--root-ca-file=ca.pem", "--flex-volume-plugin-dir=plugins", "--node-monitor-grace-period=1h"]
        self._spawn("kube-controller-manager", *common, *manager)

    def _hosts(self):
        """As a cluster's DNS would: a Service's own address or, if it has none, the address of each of its pods."""
        listed = self._kubectl("get", "services,endpoints", "--all-namespaces", "--output=json")
        hosts = {}
        for item in json.loads(listed or "{}").get("items", []):  # the Services come first
            name = "{name}.{namespace}.svc.cluster.local".format_map(item["metadata"])
            if item["kind"] == "Service" and item["spec"]["clusterIP"] != "None":
                hosts[name] = [item["spec"]["clusterIP"]]
            elif item["kind"] == "Endpoints":
                subsets = item.get("subsets", [])
                hosts.setdefault(name, [each["ip"] for subset in subsets for each in subset.get("addresses", [])])
        return ",".join(f"{ip} {name}" for name in hosts for ip in hosts[name])

    def _start_dns(self):
        stopped = threading.Event()

        def send_changes():
            sent = ""
            while not stopped.wait(4):
                if (hosts := self._hosts()) and hosts != sent:
                    self._processes["node"].stdin.write(f"{hosts}\n".encode())
                    sent = hosts

        (thread := threading.Thread(target=send_changes)).start()
        self.callback(thread.join)
        self.callback(stopped.set)

    def _import(self, images):
        """The machine imports them and stops. A disk that was left half written is never used again."""
        IMPORTED.parent.mkdir(parents=True, exist_ok=True)
        target = IMPORTED.with_suffix(".partial")
        if IMPORTED.exists():
            IMPORTED.replace(target)
        else:
            _make_disk(target)
        self.callback((source := _make_disk(self.folder / "images.disk", "-d", images)).unlink)
        self._spawn(QEMU, *_machine(target, source), name="import")
        process = self._processes.pop("import")
        wait_for("the node to import the images", lambda: process.poll() is not None, seconds=3600)
        if "The images are imported." not in (self.folder / "import.log").read_text():
            raise Failure("the node did not import the images; import.log says why")
        target.replace(IMPORTED)

    def _boot(self):
        network = ["user", "id=net", "restrict=on"]
        network += [f"hostfwd=tcp:127.0.0.1:{self._kubelet_port}-:{self._kubelet_port}"]
        network += [f"guestfwd=tcp:{API_ADDRESS}:{self._api_port}-cmd:socat - TCP:127.0.0.1:{self._api_port}"]
        card = ["-netdev", ",".join(network), "-device", "virtio-net-pci,netdev=net"]
        self._spawn(QEMU, *_machine(f"{IMPORTED},snapshot=on"), *card, name="node")
