"""The images that the run needs, built with buildah from base images that it has already."""

import contextlib
import hashlib
import json
import re
import shutil
import subprocess
from pathlib import Path

from sidecar import __version__

ROOT = Path(__file__).parents[2]
LIMITS = ["--ulimit", "nofile=1024:1024", "--ulimit", "nproc=1024:1024"]
BUD = ["buildah", "bud", "--layers", "--isolation", "chroot", "--pull-never", *LIMITS]
REPOSITORY = "localhost/dedup-sidecar-e2e"
SERVER, TOOLS, PAUSE = (f"{REPOSITORY}:{tag}" for tag in (__version__, "tools", "pause"))
BASES = [  # those of the Dockerfile
    f"docker.io/library/{name.lower()}:{version}-slim-bookworm"
    for name, version in re.findall(r"(?m)^ARG (PYTHON|RUST)_VERSION=(.*)", (ROOT / "Dockerfile").read_text())
]
MANIFEST = "application/vnd.oci.image.manifest.v1+json"


class Failure(Exception):
    pass


def run(*command, input=None):
    done = subprocess.run(list(map(str, command)), input=input, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"{' '.join(map(str, command))} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


@contextlib.contextmanager
def container(image):
    """Yields its name and the folder that has its files."""
    name = run("buildah", "from", "--pull-never", *LIMITS, image).strip()
    try:
        yield name, Path(run("buildah", "mount", name).strip())
    finally:
        run("buildah", "rm", name)


def copy_program(name, root, path):
    """Copies a program on PATH, and the libraries that it needs."""
    source = Path(shutil.which(name)).resolve()
    files = {path: source}
    for library in map(Path, re.findall(r"(/\S+) \(0x", subprocess.getoutput(f"ldd '{source}'"))):
        files[library if library.name.startswith("ld-") else f"/usr/lib/{library.name}"] = library
    for target, file in files.items():
        (copy := root / Path(target).relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)


def _build_tools():
    """One image is the shipper, the log store, the bucket and the application."""
    with container("scratch") as (name, root):
        copy_program("busybox", root, "/bin/busybox")
        for applet in "sh", "sleep", "cat", "ls", "mkdir", "touch":
            (root / "bin" / applet).symlink_to("busybox")
        run("buildah", "config", "--env", "PATH=/bin", "--entrypoint", '["sleep", "inf"]', name)
        run("buildah", "commit", "--timestamp", 0, name, PAUSE)
        copy_program("rclone", root, "/bin/rclone")
        copy_program("fluent-bit", root, "/fluent-bit/bin/fluent-bit")
        (root / "fluent-bit/etc").mkdir()
        (root / "fluent-bit/etc/parsers.conf").write_text("[PARSER]\n    Name json\n    Format json\n")
        run("buildah", "commit", "--timestamp", 0, name, TOOLS)


def build():
    run("make", "-C", ROOT, "image", f"IMAGE={REPOSITORY}", f"BUILD={' '.join(BUD)}")
    _build_tools()
    return SERVER, f"{SERVER}-archive", TOOLS, PAUSE


def save(images, folder):
    """Writes an OCI layout. buildah's own has compressed layers, which an emulated node is slow to unpack."""
    (blobs := folder / "blobs/sha256").mkdir(parents=True)
    pushed, manifests = folder / "pushed", []
    for image in images:
        run("buildah", "push", "--disable-compression", "--format=oci", image, f"dir:{pushed}")
        manifest = (pushed / "manifest.json").read_bytes()
        digest = hashlib.sha256(manifest).hexdigest()
        (blobs / digest).write_bytes(manifest)
        for blob in pushed.glob("?" * len(digest)):
            blob.replace(blobs / blob.name)
        shutil.rmtree(pushed)
        entry = {"mediaType": MANIFEST, "digest": f"sha256:{digest}", "size": len(manifest)}
        manifests.append(entry | {"annotations": {"io.containerd.image.name": image}})
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (folder / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
