"""One namespace's jobs, pods and logs. Only `write` and `execute` need more than the built-in view role."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, Literal

import urllib3
import yaml
from kubernetes import config
from kubernetes.client.api_client import ApiClient
from kubernetes.client.configuration import Configuration
from kubernetes.client.exceptions import ApiException
from kubernetes.config.config_exception import ConfigException
from kubernetes.stream import ws_client
from websocket import WebSocket, WebSocketBadStatusException, WebSocketException

from steadystep_operator.api.model import Json
from steadystep_operator.api.names import JOB_LABEL, KIND, PLURAL
from steadystep_operator.api.reasons import Reason
from steadystep_operator.cli.base.errors import UsageError
from steadystep_operator.kube.client.gateway import collection_path, refusal
from steadystep_operator.kube.objects.jobs import StoredJob, read_job
from steadystep_operator.kube.objects.pods import WorkerPod, read_pod

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 10
_MAX_COMPLAINT = 300
_NOT_INSTALLED = "this cluster has no TrainingJobs: Steadystep is not installed"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ClusterError(UsageError):
    def __init__(self, message: str, status: int = 0) -> None:
        """The status is 0 if there was no answer."""
        super().__init__(" ".join(message.split())[:_MAX_COMPLAINT])
        self.status = status

    @property
    def is_transient(self) -> bool:
        return self.status in (0, HTTPStatus.TOO_MANY_REQUESTS) or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


class Cluster:
    def __init__(self, kubeconfig: Path | None, context: str | None, namespace: str | None) -> None:
        configuration = Configuration()
        try:
            own_namespace = _configure(configuration, kubeconfig, context)
        except (ConfigException, OSError, ValueError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            # The last three are what the client raises for a file that is YAML but no kubeconfig.
            raise ClusterError(f"no cluster to ask; check KUBECONFIG, --kubeconfig and --context ({error})") from None
        configuration.retries = False
        configuration.keep_alive = True  # or a log whose connection has died would seem merely quiet
        logging.getLogger("urllib3").setLevel(logging.ERROR)  # it warns of each connection beyond its pool
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)  # only where the kubeconfig asks for that
        self.namespace = namespace or own_namespace
        self._client = ApiClient(configuration)

    def jobs(self, *, everywhere: bool = False) -> list[StoredJob]:
        listing = self.read(collection_path(PLURAL) if everywhere else PLURAL, missing=_NOT_INSTALLED)
        return [self._job(body) for body in listing["items"]]

    def check_installed(self) -> None:
        self.read(PLURAL, {"limit": "1"}, _NOT_INSTALLED)

    def job(self, name: str) -> StoredJob:
        missing = f"there is no TrainingJob {name} in the namespace {self.namespace}"
        return self._job(self.read(f"{PLURAL}/{name}", missing=missing))

    def workers(self, job: StoredJob) -> list[WorkerPod]:
        """Oldest first. Those of an earlier job of the same name are left out."""
        pods = self.read("pods", {"labelSelector": f"{JOB_LABEL}={job.ref.name}"})["items"]
        workers = [pod.worker for pod in map(read_pod, pods) if pod.worker and pod.job_uid == job.ref.uid]
        return sorted(workers, key=lambda worker: worker.serial)

    def log(self, pod: str, container: str | None, *, since: str | None, follow: bool) -> Iterator[bytes]:
        """Each line begins with its time."""
        options = {"container": container, "sinceTime": since, "timestamps": "true", "follow": str(follow).lower()}
        query = {name: value for name, value in options.items() if value}
        with self._answer(f"pods/{pod}/log", query, None if follow else _ANSWER_SECONDS) as response:
            yield from response

    def warnings_about(self, prefix: str) -> list[str]:
        """The events of the objects whose names begin so, but for jobs, whose status says the same."""
        events = self.read("events", {"fieldSelector": f"type=Warning,involvedObject.kind!={KIND}"})["items"]
        named = ((event["involvedObject"].get("name", ""), event) for event in events)
        return [f"{name}: {one.get('reason')}: {one.get('message')}" for name, one in named if name.startswith(prefix)]

    def has(self, resource: str) -> bool:
        try:
            return bool(self.read(resource))
        except ClusterError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return False

    def execute(self, pod: str, container: str, command: Sequence[str]) -> WebSocket:
        """Raises ConnectionError if that container cannot be reached."""
        query = [("container", container), *(("command", word) for word in command)]
        query += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]
        path, configuration = f"{collection_path('pods', self.namespace)}/{pod}/exec", self._client.configuration
        _, url, headers, *_ = self._client.param_serialize("GET", path, auth_settings=["BearerToken"])
        url = ws_client.get_websocket_url(url, query)  # type: ignore[no-untyped-call]
        try:
            socket: WebSocket = ws_client.create_websocket(configuration, url, headers)  # type: ignore[no-untyped-call]
        except WebSocketBadStatusException as error:
            complaint = refusal(error.resp_body or b"")
            if error.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise ClusterError(complaint, error.status_code) from None
            raise ConnectionError(f"pod {pod}: {complaint}") from None
        except (WebSocketException, OSError) as error:
            raise ConnectionError(f"no answer from the API server at {configuration.host}: {error}") from None
        return socket

    def write(
        self, method: Literal["POST", "PATCH", "DELETE"], resource: str, body: Json, *, dry: bool = False
    ) -> None:
        # Or the CRD of an earlier release would drop a field that it does not know, and report success.
        query = {"fieldValidation": "Strict"} if method == "PATCH" or dry else {}
        query |= {"dryRun": "All"} if dry else {}
        with self._answer(resource, query, _ANSWER_SECONDS, method=method, body=body) as response:
            response.read()

    def _job(self, body: Json) -> StoredJob:
        job = read_job(body)
        if job.unread_status is not None and job.status.reason != Reason.UNREADABLE_STATUS:  # or the operator says so
            raise UsageError(f"cannot read the status of {job.ref.name}; is the operator of a newer release?")
        return job

    def read(self, resource: str, query: Mapping[str, str] | None = None, missing: str = "") -> Json:
        with self._answer(resource, query or {}, _ANSWER_SECONDS, missing) as response, contextlib.suppress(ValueError):
            if isinstance(body := json.loads(response.data), dict) and "metadata" in body:
                return body
        raise ClusterError(f"{self._client.configuration.host} does not answer as a Kubernetes API server does")

    @contextlib.contextmanager
    def _answer(
        self,
        resource: str,
        query: Mapping[str, str],
        patience: float | None,
        missing: str = "",
        *,
        method: str = "GET",
        body: Json | None = None,
    ) -> Iterator[Any]:
        plural, slash, rest = resource.partition("/")
        path = collection_path(plural, self.namespace) + slash + rest if plural else resource
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        request = self._client.param_serialize(
            method, path, None, list(query.items()), headers if body else None, body, auth_settings=["BearerToken"]
        )
        try:
            response = self._client.call_api(*request, _request_timeout=(_CONNECT_SECONDS, patience)).response
            with contextlib.closing(response):
                if response.status == HTTPStatus.UNAUTHORIZED:
                    raise ClusterError("the cluster does not accept your credentials; log in again", response.status)
                if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                    complaint = missing if response.status == HTTPStatus.NOT_FOUND else ""
                    raise ClusterError(complaint or refusal(response.data), response.status)
                yield response
        except (urllib3.exceptions.HTTPError, ApiException, OSError) as error:
            cause = error.__cause__ or error
            raise ClusterError(f"no answer from the API server at {self._client.configuration.host}: {cause}") from None


def _configure(configuration: Configuration, kubeconfig: Path | None, context: str | None) -> str:
    """Looks where kubectl does, and returns the namespace that it would use."""
    paths = str(kubeconfig or os.environ.get("KUBECONFIG") or "")
    default = Path("~/.kube/config").expanduser()
    if "KUBERNETES_SERVICE_HOST" in os.environ and not (paths or context or default.exists()):
        config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
        return _POD_NAMESPACE.read_text().strip()
    paths = paths or str(default)
    with _logged_errors_raised():
        config.load_kube_config(paths, context, configuration, persist_config=False)  # type: ignore[no-untyped-call]
    merged = config.kube_config.KubeConfigMerger(paths).config  # type: ignore[no-untyped-call]
    chosen = merged["contexts"].get_with_name(context or merged["current-context"])
    return str(chosen["context"].safe_get("namespace") or "default")


@contextlib.contextmanager
def _logged_errors_raised() -> Iterator[None]:
    """If a credential plugin fails, the client only logs that, and goes on as nobody."""
    errors = BufferingHandler(capacity=100)
    errors.setLevel(logging.ERROR)
    logging.root.addHandler(errors)
    try:
        yield
    finally:
        logging.root.removeHandler(errors)
    if errors.buffer:
        raise ClusterError(f"the kubeconfig's credentials cannot be had: {errors.buffer[0].getMessage()}")
