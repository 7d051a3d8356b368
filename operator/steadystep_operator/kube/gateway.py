"""Every request that the operator itself makes of the API server. Bodies are plain JSON both ways."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from http import HTTPStatus

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration

from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import API_VERSION, KIND, PLURAL
from steadystep_operator.kube.jobs import JobRef, StoredJob
from steadystep_operator.kube.problem import Event
from steadystep_operator.kube.resources import Json

COMPONENT = "steadystep-operator"
_TIMEOUT_SECONDS = 30
_PAGE_SIZE = 500
_MAX_EVENT_TEXT = 1000


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        """The status is 0 if there was no answer."""
        super().__init__(message)
        self.status = status


async def load_configuration() -> Configuration:
    """KUBECONFIG if it is set, else the pod's service account, else ~/.kube/config."""
    configuration = Configuration()
    if "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG"):
        config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    else:
        path = os.environ.get("KUBECONFIG") or None
        await config.load_kube_config(path, client_configuration=configuration, persist_config=False)  # type: ignore[no-untyped-call]
    return configuration


def collection_path(plural: str, namespace: str | None = None) -> str:
    root = f"/apis/{API_VERSION}" if plural == PLURAL else "/api/v1"
    return f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"


class Gateway:
    def __init__(self, configuration: Configuration) -> None:
        self._client = ApiClient(configuration)
        self._client.user_agent = COMPONENT

    async def close(self) -> None:
        await self._client.close()  # type: ignore[no-untyped-call]

    async def pages(self, plural: str, namespace: str | None) -> AsyncIterator[Json]:
        query = {"limit": str(_PAGE_SIZE)}
        while True:
            page = await self._request("GET", collection_path(plural, namespace), query=query)
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def get(self, plural: str, namespace: str, name: str) -> Json | None:
        try:
            return await self._request("GET", f"{collection_path(plural, namespace)}/{name}")
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def create_pod(self, manifest: Json) -> Json:
        # Strict: a misspelt field of the template is refused, not dropped.
        path = collection_path("pods", manifest["metadata"]["namespace"])
        return await self._request("POST", path, manifest, {"fieldValidation": "Strict"})

    async def delete_pod(self, namespace: str, name: str, uid: str, grace_seconds: int | None) -> Json | None:
        """Returns the pod as it now is, or None if it was already gone."""
        options: Json = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"uid": uid}}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        try:
            return await self._request("DELETE", f"{collection_path('pods', namespace)}/{name}", options)
        except ApiError as error:
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                return None
            raise

    async def write_status(self, stored: StoredJob, status: JobStatus) -> Json:
        """Fails with a conflict if the job has changed since it was read, so no decision rests on an old one."""
        ref = stored.ref
        body = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": ref.name, "uid": ref.uid, "resourceVersion": stored.resource_version},
            "status": status.model_dump(mode="json", exclude_none=True),
        }
        return await self._request("PUT", f"{collection_path(PLURAL, ref.namespace)}/{ref.name}/status", body)

    async def post_event(self, ref: JobRef, event: Event) -> None:
        now = datetime.now(UTC)
        stamp = now.strftime("%Y-%m-%dT%H:%M:%SZ")
        subject = {"apiVersion": API_VERSION, "kind": KIND, "namespace": ref.namespace, "name": ref.name}
        body = {
            "metadata": {"name": f"{ref.name}.{int(now.timestamp() * 1e6):x}"},
            "involvedObject": {**subject, "uid": ref.uid},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": _shortened(event.message),
            "source": {"component": COMPONENT},
            "firstTimestamp": stamp,
            "lastTimestamp": stamp,
            "count": 1,
        }
        await self._request("POST", collection_path("events", ref.namespace), body)

    async def _request(
        self, method: str, path: str, body: Json | None = None, query: dict[str, str] | None = None
    ) -> Json:
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                response = await self._client.call_api(*request)
                data = await response.read()  # type: ignore[no-untyped-call]
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, f"no answer from the API server: {str(error) or 'timed out'}") from None
        if response.status == HTTPStatus.UNAUTHORIZED:
            self._client.configuration.api_key = (await load_configuration()).api_key  # for the next attempt
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise ApiError(response.status, _refusal(data))
        answer: Json = json.loads(data)
        return answer


def _refusal(data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (KeyError, TypeError, ValueError):
        return data.decode(errors="replace").strip()[:_MAX_EVENT_TEXT]


def _shortened(text: str) -> str:
    """The end of a traceback says the most."""
    return text if len(text) <= _MAX_EVENT_TEXT else f"{text[:200]} ... {text[205 - _MAX_EVENT_TEXT :]}"
