"""A real S3-compatible server on the loopback: SeaweedFS, which `make test` installs."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from ranks import reserved_ports, wait_until

PROGRAM = shutil.which("weed", path=f"{Path(sys.prefix, 'seaweedfs', 'bin')}{os.pathsep}{os.environ['PATH']}")
KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "secret-of-the-test"}


def settings_for(port):
    """The variables that lead a client to that server, and nowhere else."""
    return KEYS | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


@contextmanager
def s3_server(folder):
    """Yields its port."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    flags = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-volume.max=16",
        "-volume.minFreeSpace=0",
        "-master.raftHashicorp",
        "-master.electionTimeout=1s",
        "-master.heartbeatInterval=0.6s",
    ]
    command = [PROGRAM, "server", f"-dir={folder}", *flags]
    with (
        reserved_ports(len(names)) as ports,
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [*command, *map("-{}={}".format, names, ports)], cwd=folder, env=os.environ | KEYS, stdout=log, stderr=log
        ) as server,
    ):
        try:
            wait_until(lambda: server.poll() is not None or is_listening(ports[0]))
            assert server.poll() is None, (folder / "log").read_text()
            yield ports[0]
        finally:
            server.kill()
