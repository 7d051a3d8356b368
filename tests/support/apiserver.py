"""A real etcd and kube-apiserver on loopback, with a kubeconfig of their own. The user's is never read."""

import contextlib
import http.client
import json
import secrets
import select
import shutil
import ssl
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pytest

from support.needs import unavailable
from support.ports import free_port

ROOT = Path(__file__).parents[2]
CRD = ROOT / "crds/trainingjobs.steadystep.dev.yaml"
JOBS = "/apis/steadystep.dev/v1alpha1"

Result = TypeVar("Result")


def program(name: str) -> str:
    found = shutil.which(name, path=ROOT / ".tools/bin") or shutil.which(name)
    if found:
        return found
    return unavailable(f"needs {name}: {'install it' if name in ('openssl', 'promtool') else 'run `make tools`'}")


def eventually(probe: Callable[[], Result], what: str | Callable[[], str], seconds: float = 60) -> Result:
    deadline, pause = time.monotonic() + seconds, 0.005
    while not (result := probe()):
        if time.monotonic() > deadline:
            pytest.fail(f"gave up waiting for {what() if callable(what) else what}")
        time.sleep(pause)
        pause = min(1.5 * pause, 0.1)
    return result


@contextlib.contextmanager
def running(command: Sequence[object], log: Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ApiServer:
    folder: Path
    port: int
    token: str
    _idle: list[http.client.HTTPSConnection] = field(default_factory=list)  # a handshake costs more than a request

    @property
    def certificate(self) -> Path:
        return self.folder / "apiserver.crt"

    def kubeconfig(self, user: str = "admin", token: str | None = None, proxy_port: int | None = None) -> Path:
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(self.certificate)}
        if proxy_port:
            cluster = {"server": f"http://127.0.0.1:{proxy_port}"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token or self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        path = self.folder / f"{user}-{proxy_port or self.port}.kubeconfig"
        if not path.exists():
            path.write_text(json.dumps(config))
        return path

    def kubectl(self, *arguments: object, stdin: str = "", check: bool = True) -> subprocess.CompletedProcess[str]:
        command = [program("kubectl"), f"--kubeconfig={self.kubeconfig()}", f"--cache-dir={self.folder / 'cache'}"]
        done = subprocess.run([*command, *map(str, arguments)], input=stdin, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done

    def request(self, method: str, path: str, body: Any = None) -> Any:
        """A PATCH is a merge patch."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        with self._connection() as connection:
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
        answer = json.loads(text) if text.startswith("{") else {"message": text}
        if response.status >= 300:
            raise Refused(response.status, answer["message"])
        return answer

    def serves(self, path: str) -> bool:
        try:
            return bool(self.request("GET", path))
        except (OSError, Refused):
            return False

    def new_namespace(self, labels: dict[str, str] | None = None) -> str:
        metadata = {"generateName": "test-", "labels": labels or {}}
        name = self.request("POST", "/api/v1/namespaces", {"metadata": metadata})["metadata"]["name"]
        self.request("POST", f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})
        return name

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextlib.contextmanager
    def _connection(self) -> Iterator[http.client.HTTPSConnection]:
        try:
            connection = self._idle.pop()
        except IndexError:
            context = ssl.create_default_context(cafile=self.certificate)
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=context)
        if connection.sock and select.select([connection.sock], [], [], 0)[0]:
            connection.close()  # the server has hung up on it, and the next request dials again
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)


@contextlib.contextmanager
def api_server(folder: Path) -> Iterator[ApiServer]:
    """With the TrainingJob CRD installed."""
    etcd, apiserver, openssl, _ = map(program, ("etcd", "kube-apiserver", "openssl", "kubectl"))
    server = ApiServer(folder, free_port(), secrets.token_hex(16))
    key, tokens = folder / "accounts.key", folder / "tokens.csv"
    subprocess.run([openssl, "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    tokens.write_text(f"{server.token},admin,admin,system:masters\n")
    store, peer = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    etcd_command = [
        etcd,
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        "--unsafe-no-fsync",
    ]
    apiserver_command = [
        apiserver,
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={server.port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={tokens}",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement,PodNodeSelector",
        # No controller is running that would take the first taint off a new node.
        "--disable-admission-plugins=TaintNodesByCondition",
    ]
    log = folder / "apiserver.log"
    with (
        running(etcd_command, folder / "etcd.log") as store_process,
        running(apiserver_command, log) as process,
        contextlib.closing(server),
    ):
        eventually(lambda: process.poll() is not None or server.serves("/readyz"), "the API server", seconds=180)
        assert store_process.poll() is None, (folder / "etcd.log").read_text()[-2000:]
        assert process.poll() is None, log.read_text()[-2000:]
        server.kubectl("apply", "-f", CRD)
        eventually(lambda: server.serves(f"{JOBS}/trainingjobs"), "the CRD")
        yield server
