"""A real kube-apiserver and etcd on loopback, from the programs on PATH. There is no kubelet: tests
set pod status.
"""

import contextlib
import ssl
import subprocess

import httpx

from manylora.router.envoy.gateway import self_signed
from tests.support.postgres import free_port
from tests.support.server import wait_until

GROUP = "inference.networking.k8s.io"


def _object(required, **properties):
    return {"type": "object", "required": required.split(), "properties": properties}


_TEXT, _PORT = {"type": "string"}, _object("number", number={"type": "integer"})
_POOL = _object(
    "selector targetPorts endpointPickerRef",
    selector=_object("matchLabels", matchLabels={"type": "object", "additionalProperties": _TEXT}),
    targetPorts={"type": "array", "items": _PORT},
    endpointPickerRef=_object(
        "name port", name=_TEXT, port=_PORT, failureMode={"enum": ["FailOpen", "FailClose"]} | _TEXT
    ),
)
POOL_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {
        "name": f"inferencepools.{GROUP}",
        "annotations": {"api-approved.kubernetes.io": "unapproved, a test"},
    },
    "spec": {
        "group": GROUP,
        "scope": "Namespaced",
        "names": {"kind": "InferencePool", "plural": "inferencepools"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": _object("spec", spec=_POOL)},
            }
        ],
    },
}
"""A stand-in for the published CRD, with the same required fields."""


class ApiServer:
    def __init__(self, folder):
        self.folder = folder
        self.url = f"https://127.0.0.1:{(port := free_port())}"
        store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        key, certificate = self_signed()
        (folder / "signing.key").write_bytes(key)
        (folder / "signing.crt").write_bytes(certificate)
        (folder / "tokens.csv").write_text('admin-token,admin,1,"system:masters"\n')
        self._commands = {
            "etcd": f"--data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store} "
            f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers} "
            f"--initial-cluster=default={peers}",
            "kube-apiserver": f"--etcd-servers={store} --secure-port={port} "
            "--bind-address=127.0.0.1 "
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certs "
            "--service-account-key-file=signing.crt "
            f"--service-account-signing-key-file=signing.key --service-account-issuer={self.url} "
            "--token-auth-file=tokens.csv --authorization-mode=RBAC "
            "--service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=ServiceAccount",
        }
        self._processes = {}

    def start(self, program):
        with open(self.folder / f"{program}.log", "a") as log:
            command = [program, *self._commands[program].split()]
            self._processes[program] = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log
            )
        if program == "kube-apiserver":
            wait_until(self._is_ready, 300)

    def kill(self, program):
        process = self._processes.pop(program)
        process.kill()
        process.wait()

    def _is_ready(self):
        assert self._processes["kube-apiserver"].poll() is None, (
            self.folder / "kube-apiserver.log"
        ).read_text()[-2000:]
        with contextlib.suppress(OSError, httpx.TransportError):
            self.authority = (self.folder / "certs/apiserver.crt").read_text()
            trust = ssl.create_default_context(cadata=self.authority or "not written yet")
            headers = {"authorization": "Bearer admin-token"}
            self.http = httpx.Client(
                base_url=self.url, verify=trust, headers=headers, timeout=120, trust_env=False
            )
            return (
                self.http.get("/readyz").is_success
                and self.http.get("/api/v1/namespaces/default").is_success
            )

    def path(self, api_version, kind):
        scope = "" if kind == "CustomResourceDefinition" else "/namespaces/default"
        return f"/{'apis' if '/' in api_version else 'api'}/{api_version}{scope}/{kind.lower()}s"

    def create(self, manifest):
        path = self.path(manifest["apiVersion"], manifest["kind"])
        return self.http.post(path, json=manifest, params={"fieldValidation": "Strict"})

    def patch(self, path, changes):
        response = self.http.patch(
            path, json=changes, headers={"content-type": "application/merge-patch+json"}
        )
        assert response.is_success, response.text


@contextlib.contextmanager
def api_server(folder):
    server = ApiServer(folder)
    try:
        server.start("etcd")
        server.start("kube-apiserver")
        yield server
    finally:
        for program in list(server._processes):
            server.kill(program)
