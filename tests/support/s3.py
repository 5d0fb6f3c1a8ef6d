"""A real S3-compatible server on loopback, which checks signatures: `rclone serve s3`."""

import os
import subprocess

from tests.support.programs import eventually, free_port, listening, require

KEY_ID, SECRET = "test-key-id", "test-secret-key"


def environment(port):
    """The variables that point boto3 at a loopback port, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "no_proxy": "127.0.0.1",
    }


class S3:
    """`url` names an empty bucket, whose objects are the files under `files`. They outlast `stop` and `start`."""

    def __init__(self, folder):
        self.port, self.process, self._folder = free_port(), None, folder
        self.url, self.env, self.files = "s3://logs", environment(self.port), folder / "buckets" / "logs"
        self._command = [require("rclone"), "serve", "s3", self.files.parent, "--addr", f"127.0.0.1:{self.port}"]
        self._command += ["--auth-key", f"{KEY_ID},{SECRET}", "--config", "", "--cache-dir", folder / "cache"]
        self.files.mkdir(parents=True, exist_ok=True)

    def start(self):
        with (self._folder / "rclone.log").open("ab") as log:
            command = list(map(str, self._command))
            self.process = subprocess.Popen(command, env={"HOME": str(self._folder)}, stdout=log, stderr=log)
        eventually(lambda: self.process.poll() is not None or listening(self.port))
        assert self.process.poll() is None, (self._folder / "rclone.log").read_text()
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()

    def reread(self):
        """Call it after you change `files`, since the server remembers its listings. With no cache it can hang."""
        self.stop()
        self.start()
