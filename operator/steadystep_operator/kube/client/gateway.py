"""Every request that the operator itself makes of the API server. Bodies are plain JSON both ways."""

import asyncio
import json
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration
from pydantic import BaseModel, Field, ValidationError

from steadystep_operator.api.model import Json, timestamp
from steadystep_operator.api.names import API_VERSION, DNS_SUBDOMAIN, KIND, PLURAL
from steadystep_operator.api.status import JobStatus
from steadystep_operator.kube.objects.jobs import Event, JobRef, StoredJob
from steadystep_operator.kube.objects.workloads import KUEUE, KUEUE_VERSION

DRA = "resource.k8s.io"
COMPONENT = "steadystep-operator"
_TIMEOUT_SECONDS = 30
_THROTTLED_ATTEMPTS = 4
_MAX_RETRY_AFTER_SECONDS = 60
PAGE_SIZE = 250
_MAX_EVENT_TEXT = 1000
_ROOTS = {
    PLURAL: f"/apis/{API_VERSION}",
    "jobs": "/apis/batch/v1",
    "leases": "/apis/coordination.k8s.io/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
    "priorityclasses": "/apis/scheduling.k8s.io/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
    **dict.fromkeys(("deviceclasses", "resourceslices", "resourceclaims", "resourceclaimtemplates"), f"/apis/{DRA}/v1"),
    **dict.fromkeys(("workloads", "resourceflavors", "workloadpriorityclasses"), f"/apis/{KUEUE}/{KUEUE_VERSION}"),
}


class _Metadata(BaseModel):
    uid: str = ""
    version: int = Field(alias="resourceVersion")
    next_page: str = Field(default="", alias="continue")


class _Item(BaseModel):
    metadata: _Metadata


class _Outline(_Item):
    items: list[_Item]


class Page:
    """One page of a list. Most pages of a repeated list hold no news, and are not worth decoding in full."""

    def __init__(self, data: bytes) -> None:
        try:
            outline = _Outline.model_validate_json(data)
        except ValidationError:  # this parser has a lower limit on nesting, which one job's template could exceed
            outline = _Outline.model_validate(json.loads(data))
        self.version = outline.metadata.version
        self.next_page = outline.metadata.next_page
        self.versions = {item.metadata.uid: item.metadata.version for item in outline.items}
        self._data = data

    def objects(self) -> list[Json]:
        items: list[Json] = json.loads(self._data)["items"]
        return items


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        """The status is 0 if there was no answer."""
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Of an object, by validation or admission. 500 is the answer for as long as a webhook is down."""
        return self.status in (400, 403, 422, 500)

    @property
    def is_overload(self) -> bool:
        return self.status == HTTPStatus.TOO_MANY_REQUESTS or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


async def load_configuration() -> Configuration:
    """KUBECONFIG if it is set, else the pod's service account, else ~/.kube/config."""
    configuration = Configuration()
    if "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG"):
        config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    else:
        path = os.environ.get("KUBECONFIG") or None
        await config.load_kube_config(path, client_configuration=configuration, persist_config=False)  # type: ignore[no-untyped-call]
    if not (configuration.proxy or _is_behind_proxy(configuration.host)):
        # Or aiohttp looks for a proxy before every request, and goes through another thread to do so.
        configuration.client_session_kwargs = {"trust_env": False}
    return configuration


def _is_behind_proxy(url: str) -> bool:
    server = urlsplit(url)
    return server.scheme in getproxies() and not proxy_bypass(server.hostname or "")


def collection_path(plural: str, namespace: str | None = None) -> str:
    root = _ROOTS.get(plural, "/api/v1")
    return f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"


class Gateway:
    def __init__(self, configuration: Configuration, may_write: Callable[[], bool] = lambda: True) -> None:
        self._may_write = may_write
        self._client = ApiClient(configuration)
        self._client.user_agent = COMPONENT

    async def close(self) -> None:
        await self._client.close()  # type: ignore[no-untyped-call]

    async def pages(self, plural: str, namespace: str | None) -> AsyncIterator[Page]:
        query = {"limit": str(PAGE_SIZE)}
        while True:
            page = Page(await self._send("GET", collection_path(plural, namespace), None, query))
            yield page
            if not page.next_page:
                return
            query["continue"] = page.next_page

    async def get(self, plural: str, namespace: str | None, name: str) -> Json | None:
        if not re.fullmatch(DNS_SUBDOMAIN, name):
            return None  # a user may have written anything, and it must not become another path
        return await _unless(self._request("GET", f"{collection_path(plural, namespace)}/{name}"), HTTPStatus.NOT_FOUND)

    async def warnings_about(self, namespace: str, uid: str) -> list[Json]:
        query = {"fieldSelector": f"involvedObject.uid={uid},type=Warning"}
        return list((await self._request("GET", collection_path("events", namespace), None, query))["items"])

    async def create(self, plural: str, manifest: Json, *, dry_run: bool = False) -> Json:
        # Strict: a misspelt field of a pod template is refused, not dropped.
        path = collection_path(plural, manifest["metadata"]["namespace"])
        return await self._request(
            "POST", path, manifest, {"fieldValidation": "Strict", **({"dryRun": "All"} if dry_run else {})}
        )

    async def create_if_absent(self, plural: str, manifest: Json) -> Json | None:
        return await _unless(self.create(plural, manifest), HTTPStatus.CONFLICT)

    async def apply(self, plural: str, manifest: Json) -> None:
        path = f"{collection_path(plural, manifest['metadata']['namespace'])}/{manifest['metadata']['name']}"
        await self._request("PATCH", path, manifest, {"fieldManager": COMPONENT, "force": "true"})

    async def write_replicas(self, stored: StoredJob, replicas: int) -> bool:
        """An autoscaler cannot read a job that has none. False if it is refused, or the job has changed meanwhile."""
        metadata = {
            "name": stored.ref.name,
            "namespace": stored.ref.namespace,
            "resourceVersion": stored.resource_version,
        }
        scale = {"apiVersion": "autoscaling/v1", "kind": "Scale", "metadata": metadata, "spec": {"replicas": replicas}}
        path = f"{collection_path(PLURAL, stored.ref.namespace)}/{stored.ref.name}/scale"
        refusals = (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
        return await _unless(self._request("PUT", path, scale), *refusals) is not None

    async def replace_status(self, plural: str, body: Json) -> Json | None:
        """None if the object has changed or gone since it was read."""
        path = f"{collection_path(plural, body['metadata']['namespace'])}/{body['metadata']['name']}/status"
        return await _unless(self._request("PUT", path, body), HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)

    async def delete(self, plural: str, namespace: str, name: str, uid: str) -> None:
        await self._delete(plural, namespace, name, {"preconditions": {"uid": uid}})

    async def replace(self, plural: str, body: Json) -> Json:
        """Fails with a conflict unless the body's resourceVersion is the current one."""
        metadata = body["metadata"]
        return await self._request("PUT", f"{collection_path(plural, metadata['namespace'])}/{metadata['name']}", body)

    async def delete_job(self, stored: StoredJob) -> None:
        """Unless it has been edited since it was read."""
        preconditions = {"uid": stored.ref.uid, "resourceVersion": stored.resource_version}
        options: Json = {"preconditions": preconditions, "propagationPolicy": "Background"}
        await self._delete(PLURAL, stored.ref.namespace, stored.ref.name, options)

    async def delete_pod(self, namespace: str, name: str, uid: str, grace_seconds: int | None) -> Json | None:
        """Returns the pod as it now is, or None if it was already gone."""
        options: Json = {"preconditions": {"uid": uid}}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        return await self._delete("pods", namespace, name, options)

    async def write_pod_condition(self, pod: Json, condition: Json) -> Json:
        """In place of any others. Fails with a conflict unless the pod is as given."""
        metadata = pod["metadata"]
        path = f"{collection_path('pods', metadata['namespace'])}/{metadata['name']}/status"
        return await self._request("PUT", path, {**pod, "status": {**pod["status"], "conditions": [condition]}})

    async def write_status(self, stored: StoredJob, status: JobStatus) -> Json | None:
        """None if the job has changed or gone since it was read, so that no decision rests on an old one."""
        ref = stored.ref
        body = {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": ref.name, "uid": ref.uid, "resourceVersion": stored.resource_version},
            "status": status.saved() | (stored.unread_status or {}),
        }
        request = self._request("PUT", f"{collection_path(PLURAL, ref.namespace)}/{ref.name}/status", body)
        return await _unless(request, HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)

    async def post_event(self, ref: JobRef, event: Event) -> None:
        now = time.time()
        stamp = timestamp(now)
        subject = {"apiVersion": API_VERSION, "kind": KIND, "namespace": ref.namespace, "name": ref.name}
        body = {
            "metadata": {"name": f"{ref.name}.{int(now * 1e6):x}"},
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

    async def _delete(self, plural: str, namespace: str, name: str, options: Json) -> Json | None:
        body = {"apiVersion": "v1", "kind": "DeleteOptions", **options}
        request = self._request("DELETE", f"{collection_path(plural, namespace)}/{name}", body)
        return await _unless(request, HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)

    async def _request(
        self, method: str, path: str, body: Json | None = None, query: dict[str, str] | None = None
    ) -> Json:
        answer: Json = json.loads(await self._send(method, path, body, query))
        return answer

    async def _send(self, method: str, path: str, body: Json | None, query: dict[str, str] | None) -> bytes:
        for _ in range(_THROTTLED_ATTEMPTS - 1):
            try:
                return await self._attempt(method, path, body, query)
            except ApiError as error:
                if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                    raise
        return await self._attempt(method, path, body, query)

    async def _attempt(self, method: str, path: str, body: Json | None, query: dict[str, str] | None) -> bytes:
        # A process that was frozen past its lease wakes in the middle of a reconcile, before any timer can stop it.
        if method != "GET" and not self._may_write():
            raise ApiError(0, "this replica does not hold the lease")
        content_type = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                response = await self._client.call_api(*request)
                data: bytes = await response.read()  # type: ignore[no-untyped-call]
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(0, f"no answer from the API server: {str(error) or 'timed out'}") from None
        if response.status == HTTPStatus.UNAUTHORIZED:
            self._client.configuration.api_key = (await load_configuration()).api_key  # for the next attempt
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            await asyncio.sleep(_retry_after(response.headers.get("Retry-After", "")))
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise ApiError(response.status, refusal(data))
        return data


async def _unless(request: Awaitable[Json], *statuses: HTTPStatus) -> Json | None:
    """None for a refusal with one of these."""
    try:
        return await request
    except ApiError as error:
        if error.status not in statuses:
            raise
        return None


def _retry_after(header: str) -> float:
    return min(float(header), _MAX_RETRY_AFTER_SECONDS) if header.isdecimal() else 1


def refusal(data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (KeyError, TypeError, ValueError):
        return data.decode(errors="replace").strip()[:_MAX_EVENT_TEXT]


def _shortened(text: str) -> str:
    """The end of a traceback says the most."""
    return text if len(text) <= _MAX_EVENT_TEXT else f"{text[:200]} ... {text[205 - _MAX_EVENT_TEXT :]}"
