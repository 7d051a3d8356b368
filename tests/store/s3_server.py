"""SeaweedFS as a real S3 server on loopback."""

import contextlib
import http.client
import json
import secrets
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from obstore.store import S3Store

from support.apiserver import eventually, program, running
from support.ports import free_port

BUCKET, OPEN_BUCKET = "runs", "open"  # the second also takes requests that are not signed
KEY, SECRET = "test-key", "test-secret"


@dataclass(frozen=True)
class S3Server:
    address: str
    port: int
    process: subprocess.Popen

    @property
    def variables(self):
        endpoint = f"http://{self.address}:{self.port}"
        return {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    @property
    def bucket(self):
        """A client that has nothing of ours."""
        endpoint, options = self.variables["AWS_ENDPOINT_URL"], {"allow_http": True}
        return S3Store(BUCKET, endpoint=endpoint, access_key_id=KEY, secret_access_key=SECRET, client_options=options)

    def new_uri(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}/run"

    def objects(self, uri):
        """By their names below the folder."""
        prefix = uri.removeprefix(f"s3://{BUCKET}/")
        return {one["path"].removeprefix(f"{prefix}/"): one for one in self.bucket.list(prefix).collect()}

    def download(self, uri, folder):
        """As `aws s3 sync` would."""
        for name, found in self.objects(uri).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.bucket.get(found["path"]).bytes())
        return folder

    def upload(self, folder, uri):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.bucket.put(f"{uri.removeprefix(f's3://{BUCKET}/')}/{path.relative_to(folder)}", path)

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


def command(folder, ports, address="127.0.0.1"):
    """`ports` are eight, the first for S3. Only that one is served on `address`."""
    identities = [
        {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]},
        {"name": "anonymous", "actions": [f"{action}:{OPEN_BUCKET}" for action in ("Read", "Write", "List")]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "filer", "master", "volume") for kind in ("", ".grpc")]
    options = dict(zip(names, ports, strict=True)) | {
        "dir": folder,
        "ip": "127.0.0.1",
        "s3.ip.bind": address,
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": folder / "s3.sock",
        "filer.localSocket": folder / "filer.sock",
        "master.peers": "none",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
    }
    return [program("weed"), "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]


@contextlib.contextmanager
def started(folder, address="127.0.0.1"):
    ports = [free_port() for _ in range(8)]
    one_volume = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # for each bucket; more take ten seconds
    with contextlib.ExitStack() as stack:
        for port in ports:  # it puts these there, whatever it is told
            stack.callback(lambda port=port: [path.unlink() for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock")])
        process = stack.enter_context(running(command(folder, ports, address), folder / "log", env=one_volume))
        log = (folder / "log").read_text
        for bucket in (BUCKET, OPEN_BUCKET):  # to the filer, a bucket is a folder
            eventually(lambda name=bucket: _status(ports[2], "PUT", f"/buckets/{name}/ready") == 201, log)
        eventually(lambda: _status(ports[0], "PUT", f"/{OPEN_BUCKET}/ready", address) == 200, log)
        yield S3Server(address, ports[0], process)


def _status(port, method, path, address="127.0.0.1"):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(address, port)) as connection:
        connection.request(method, path, b"1")
        return connection.getresponse().status
    return None
