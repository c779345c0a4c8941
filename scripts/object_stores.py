"""An S3 server and a Google Cloud Storage emulator for tests, each with one bucket, behind a proxy.

SeaweedFS comes from conda-forge, which needs micromamba, and fake-gcs-server is built with Go. Both are
installed under .tools/ when they are first needed.
"""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

from scripts.hosts import Host
from scripts.processes import LOOPBACK, ROOT, TOOLS, free_ports, wait_for_port, wait_until
from scripts.store_proxy import Proxy

_FAKE_GCS_VERSION = "1.56.1"
_CLIENT_SETTINGS = ("AWS_", "S3_", "GOOGLE_", "STORAGE_EMULATOR_")


@dataclasses.dataclass(frozen=True)
class Bucket:
    root: str
    proxy: Proxy

    @contextlib.contextmanager
    def as_default(self) -> Iterator["Bucket"]:
        """Points every client of this process and its children here, and hides the user's own accounts."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith(_CLIENT_SETTINGS)}
        settings = {
            "S3_ENDPOINT": self.proxy.url(),
            "STORAGE_EMULATOR_HOST": self.proxy.url(),
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "no_proxy": "*",
            "NO_PROXY": "*",
        }
        with mock.patch.dict(os.environ, {**kept, **settings}, clear=True):
            yield self


def _installed(program: Path, command: Sequence[str], **environment: str) -> Path:
    if not program.exists():
        if not shutil.which(command[0]):
            raise RuntimeError(f"Installing {program.name} needs {command[0]}, which is not on PATH.")
        subprocess.run(command, check=True, env={**os.environ, **environment})
    return program


def install_seaweedfs() -> Path:
    folder = TOOLS / "seaweedfs"
    command = ["micromamba", "create", "--yes", "--quiet", f"--prefix={folder}", "--channel=conda-forge"]
    return _installed(folder / "bin" / "weed", [*command, "seaweedfs"])


def install_fake_gcs() -> Path:
    folder = TOOLS / f"fake-gcs-server-{_FAKE_GCS_VERSION}"
    command = ["go", "install", f"github.com/fsouza/fake-gcs-server@v{_FAKE_GCS_VERSION}"]
    return _installed(folder / "fake-gcs-server", command, GOBIN=str(folder))


@contextlib.contextmanager
def _proxy(host: Host, store_port: int, ports: Sequence[int], *flags: str) -> Iterator[Proxy]:
    command = [sys.executable, ROOT / "scripts" / "store_proxy.py", host.address, store_port, *ports, *flags]
    with host.running("proxy", command) as process:
        wait_for_port(process, host.address, ports[-1], host.log("proxy"))
        yield Proxy(host.address, ports)


@contextlib.contextmanager
def s3(host: Host, clients: int = 1) -> Iterator[Bucket]:
    (host.folder / "data").mkdir(parents=True)
    s3_port, *ports = free_ports(8 + clients)
    ports, proxy_ports = ports[:7], ports[7:]
    others = [
        "master.port",
        "master.port.grpc",
        "volume.port",
        "volume.port.grpc",
        "filer.port",
        "filer.port.grpc",
        "s3.port.grpc",
    ]
    command = [
        *(install_seaweedfs(), "server", "-dir=data", f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=200"),
        *("-s3", f"-s3.port={s3_port}", "-s3.port.iceberg=0", "-s3.idleTimeout=3600"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={number}" for name, number in zip(others, ports, strict=True)),
    ]
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
    with (
        _without_sockets(ports),
        host.running("s3", command, keys),
        _proxy(host, s3_port, proxy_ports) as proxy,
    ):
        bucket = Bucket("s3://bucket", proxy)
        with bucket.as_default():
            _create_s3_bucket(proxy.url(), host.log("s3"))
        yield bucket


@contextlib.contextmanager
def _without_sockets(ports: Sequence[int]) -> Iterator[None]:
    """SeaweedFS makes a socket in /tmp for each of its gRPC ports, whatever it is told."""
    try:
        yield
    finally:
        for port in ports:
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()


def _create_s3_bucket(url: str, log: Path) -> None:
    import botocore.config
    import botocore.exceptions
    import botocore.session

    once = botocore.config.Config(retries={"total_max_attempts": 1})
    client = botocore.session.Session().create_client("s3", endpoint_url=url, config=once)

    def created() -> bool:
        with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="bucket")
            # The server holds up one of its first uploads for some seconds, while it makes room.
            return all(client.put_object(Bucket="bucket", Key="ready", Body=b"ready") for _ in range(3))
        return False

    wait_until(created, f"the S3 server, whose log is {log}")


@contextlib.contextmanager
def gcs(host: Host) -> Iterator[Bucket]:
    (host.folder / "data" / "bucket").mkdir(parents=True)
    port, gcs_port = free_ports(2)
    command = [
        *(install_fake_gcs(), "-backend=memory", "-data=data", "-scheme=http", "-log-level=error"),
        *(f"-host={LOOPBACK}", f"-port={gcs_port}", f"-public-host={LOOPBACK}"),
    ]
    with host.running("gcs", command) as process, _proxy(host, gcs_port, [port], "--fake-gcs") as proxy:
        wait_for_port(process, LOOPBACK, gcs_port, host.log("gcs"))
        yield Bucket("gs://bucket", proxy)
