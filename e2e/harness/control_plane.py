"""etcd, the API server, the controllers, the scheduler and DNS."""

import json
import secrets
from pathlib import Path

from e2e.harness.network import API_SERVICE_ADDRESS, CONTROL_PLANE_ADDRESS, SERVICE_RANGE
from e2e.harness.programs import run, spawn, succeeds, wait_for

_ETCD = "http://127.0.0.1:2379"


def start_control_plane(state: Path) -> None:
    kubeconfig, logs = state / "kubeconfig", state / "logs"
    key, certificate, tokens = state / "tls.key", state / "tls.crt", state / "tokens.csv"
    signing_key = state / "service-accounts.key"
    token = secrets.token_hex(16)
    tokens.write_text(f"{token},admin,admin,system:masters\n")
    _write_kubeconfig(kubeconfig, certificate, token)
    run("openssl", "genrsa", "-out", signing_key, "2048")
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "365", "-subj", "/CN=steadystep-test"),
        *("-addext", f"subjectAltName=IP:{CONTROL_PLANE_ADDRESS},IP:{API_SERVICE_ADDRESS},DNS:kubernetes.default.svc"),
        *("-keyout", key, "-out", certificate),
    )

    spawn(
        logs / "etcd.log",
        *("etcd", f"--data-dir={state / 'etcd'}", f"--listen-client-urls={_ETCD}", f"--advertise-client-urls={_ETCD}"),
        "--listen-peer-urls=http://127.0.0.1:2380",
    )
    spawn(
        logs / "kube-apiserver.log",
        "kube-apiserver",
        f"--etcd-servers={_ETCD}",
        f"--advertise-address={CONTROL_PLANE_ADDRESS}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        f"--token-auth-file={tokens}",
        "--authorization-mode=RBAC",
        # As on OpenShift: it makes the chart's rule for trainingjobs/finalizers count.
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        f"--service-account-key-file={signing_key}",
        f"--service-account-signing-key-file={signing_key}",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-cluster-ip-range={SERVICE_RANGE}",
        "--kubelet-preferred-address-types=InternalIP",
    )
    wait_for("the API server", lambda: succeeds("kubectl", f"--kubeconfig={kubeconfig}", "get", "--raw=/readyz"))

    client = (f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0")
    spawn(logs / "kube-scheduler.log", "kube-scheduler", *client)
    spawn(
        logs / "kube-controller-manager.log",
        *("kube-controller-manager", *client, f"--root-ca-file={certificate}"),
        f"--service-account-private-key-file={signing_key}",
        f"--flex-volume-plugin-dir={state / 'flex-volumes'}",  # it creates the folder
    )
    corefile = state / "Corefile"
    zones = "cluster.local in-addr.arpa ip6.arpa"  # torch looks up the names of its peers' addresses
    corefile.write_text(f'. {{\n kubernetes {zones} {{\n  kubeconfig "{kubeconfig}" test\n }}\n}}\n')
    spawn(logs / "coredns.log", "coredns", "-conf", corefile)


def _write_kubeconfig(path: Path, certificate: Path, token: str) -> None:
    server = {"server": f"https://{CONTROL_PLANE_ADDRESS}:6443", "certificate-authority": str(certificate)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    path.write_text(json.dumps(config))
    path.chmod(0o600)
