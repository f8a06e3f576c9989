"""Finds replicas in Kubernetes: the ready pods of an InferencePool, or of a label selector."""

import asyncio
import contextlib
import json
import logging
import os
import ssl
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp

from manylora.errors import ConfigError
from manylora.router.discovery.sources import Source, endpoint_url
from manylora.router.replica import describe

POOL_GROUPS = {"inference.networking.k8s.io": "v1", "inference.networking.x-k8s.io": "v1alpha2"}
SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"

_ACTIVE_PORTS = "inference.networking.k8s.io/active-ports"
_WATCH_SECONDS = 300
_RETRY_SECONDS = 2.0

Objects = dict[str, dict[str, Any]]

logger = logging.getLogger(__name__)


class Selection(NamedTuple):
    labels: str
    ports: tuple[int, ...]


class KubernetesClient:
    """One namespace of an API server.

    `credentials` is a folder like a pod's: token, ca.crt, namespace.
    """

    def __init__(self, url: str | None, credentials: str | None, namespace: str | None) -> None:
        host = os.environ.get("KUBERNETES_SERVICE_HOST")
        port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
        if not url and not host:
            raise ConfigError(
                "This is not a Kubernetes pod. Run `kubectl proxy`, and pass its URL as --kube-api."
            )
        self._url = (url or endpoint_url(host or "", int(port), "https")).rstrip("/")
        if not self._url.startswith(("http://", "https://")):
            raise ConfigError(
                f"--kube-api is {url!r}; write it as a URL, such as http://127.0.0.1:8001."
            )
        # A pod's own token goes to its own cluster only.
        self._folder = Path(credentials or SERVICE_ACCOUNT) if credentials or not url else None
        try:
            if self._folder and not self._read("token"):
                raise ConfigError(
                    f"{self._folder} has no token. Mount the service account, or set "
                    "--kube-credentials."
                )
            authority = self._read("ca.crt")
            self._tls = ssl.create_default_context(cadata=authority) if authority else True
            self._namespace = quote(namespace or self._read("namespace") or "default", safe="")
        except (OSError, UnicodeError) as error:
            raise ConfigError(
                f"Cannot read the Kubernetes credentials in {self._folder}: {error}."
            ) from None

    async def pods(self, selection: Selection) -> Source:
        async for pods in self._watch(
            f"/api/v1/namespaces/{self._namespace}/pods", labelSelector=selection.labels
        ):
            yield {url for pod in pods.values() for url in _pod_urls(pod, selection.ports)}

    async def pool(self, name: str, group: str) -> Source:
        """Follows the pool as well as its pods, so an edited selector takes effect."""
        changes: asyncio.Queue[Iterable[str]] = asyncio.Queue()
        following = asyncio.create_task(self._follow_pool(name, group, changes))
        following.add_done_callback(lambda _: changes.put_nowait(()))
        try:
            while True:
                urls = await changes.get()
                if following.done():
                    following.result()
                yield set(urls)
        finally:
            following.cancel()

    async def _follow_pool(
        self, name: str, group: str, changes: asyncio.Queue[Iterable[str]]
    ) -> None:
        async def follow_pods(selection: Selection) -> None:
            async for urls in self.pods(selection):
                changes.put_nowait(urls)

        path = f"/apis/{group}/{POOL_GROUPS[group]}/namespaces/{self._namespace}/inferencepools"
        selection: Selection | None = None
        pods: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as tasks:
            async for pools in self._watch(path, fieldSelector=f"metadata.name={name}"):
                previous = selection
                selection = _selection(pools[name]["spec"]) if name in pools else None
                if selection is not None and selection == previous:
                    continue
                if pods is not None:
                    pods.cancel()
                if selection is not None:
                    pods = tasks.create_task(follow_pods(selection))
                    continue
                logger.warning(
                    "There is no InferencePool %r in namespace %r. Waiting for it.",
                    name,
                    self._namespace,
                )
                if previous is not None:
                    changes.put_nowait(())

    async def _watch(self, path: str, **selector: str) -> AsyncIterator[Objects]:
        """All matching objects by name, at each change.

        While the API server is away, the last state stands.
        """
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=_WATCH_SECONDS + 30)
        complaint = None
        async with aiohttp.ClientSession(timeout=timeout, read_bufsize=2**22) as session:
            while True:
                try:
                    async with self._get(session, path, selector) as response:
                        listed = await response.json()
                    objects = {item["metadata"]["name"]: item for item in listed["items"]}
                    complaint = None
                    yield objects
                    since = {"resourceVersion": listed["metadata"]["resourceVersion"], "watch": "1"}
                    query = selector | since | {"timeoutSeconds": str(_WATCH_SECONDS)}
                    async with self._get(session, path, query) as response:
                        async for line in response.content:
                            if not _apply(json.loads(line), objects):
                                break
                            yield objects
                except (aiohttp.ClientError, OSError, ValueError, KeyError) as error:
                    if complaint != describe(error):
                        complaint = describe(error)
                        logger.warning("Cannot watch %s%s: %s", self._url, path, complaint)
                await asyncio.sleep(_RETRY_SECONDS)

    @contextlib.asynccontextmanager
    async def _get(
        self, session: aiohttp.ClientSession, path: str, query: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        token = self._read("token")  # Read for each call, because the kubelet rotates it.
        headers = {"authorization": f"Bearer {token}"} if token else {}
        async with session.get(
            self._url + path, params=query, headers=headers, ssl=self._tls
        ) as response:
            if response.status != 200:
                cures = {
                    403: " Grant get, list and watch on it.",
                    404: " Is the InferencePool CRD installed?",
                }
                raise ValueError(
                    f"{response.status} "
                    f"{(await response.text())[:300]}{cures.get(response.status, '')}"
                )
            yield response

    def _read(self, name: str) -> str | None:
        file = self._folder and self._folder / name
        return file.read_text("utf-8-sig").strip() if file and file.exists() else None


def _apply(event: dict[str, Any], objects: Objects) -> bool:
    """False: the watch has fallen too far behind, and the objects must be listed again."""
    if event["type"] in ("ADDED", "MODIFIED"):
        objects[event["object"]["metadata"]["name"]] = event["object"]
    elif event["type"] == "DELETED":
        objects.pop(event["object"]["metadata"]["name"], None)
    return bool(event["type"] != "ERROR")


def _selection(spec: dict[str, Any]) -> Selection:
    if "targetPorts" in spec:
        labels = spec["selector"]["matchLabels"]
        ports = tuple(port["number"] for port in spec["targetPorts"])
    else:
        labels = spec["selector"]
        ports = (spec["targetPortNumber"],)
    return Selection(",".join(f"{key}={value}" for key, value in sorted(labels.items())), ports)


def _pod_urls(pod: dict[str, Any], ports: Iterable[int]) -> list[str]:
    metadata = pod["metadata"]
    status = pod.get("status", {})
    ready = any(
        item["type"] == "Ready" and item["status"] == "True"
        for item in status.get("conditions", ())
    )
    if not ready or "deletionTimestamp" in metadata or not status.get("podIP"):
        return []
    active = metadata.get("annotations", {}).get(_ACTIVE_PORTS)
    if active is not None:
        ports = [port for port in ports if str(port) in map(str.strip, active.split(","))]
    return [endpoint_url(status["podIP"], port) for port in ports]
