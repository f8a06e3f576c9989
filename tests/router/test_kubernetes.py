"""Needs kube-apiserver and etcd on PATH:

micromamba create -y -p /tmp/kube -c conda-forge kubernetes-server etcd
PATH=$PATH:/tmp/kube/bin pytest -m slow tests/router
"""

import shutil

import pytest
import yaml

from tests.support.envoy import DEPLOY
from tests.support.kubernetes import GROUP, POOL_CRD, api_server
from tests.support.server import run_router, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("kube-apiserver") and shutil.which("etcd")), reason="needs kube-apiserver"
    ),
]

PODS = "/api/v1/namespaces/default/pods"
POOL = f"/apis/{GROUP}/v1/namespaces/default/inferencepools/manylora"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """An API server that has accepted every manifest, unknown fields being errors."""
    with api_server(tmp_path_factory.mktemp("cluster")) as server:
        restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/warn": "restricted"}}}
        server.patch("/api/v1/namespaces/default", restricted)
        assert server.create(POOL_CRD).status_code == 201
        wait_until(lambda: server.http.get(POOL.removesuffix("/manylora")).is_success)
        for file in sorted(DEPLOY.glob("kubernetes/*.yaml")):
            for manifest in yaml.safe_load_all(file.read_text()):
                response = server.create(manifest)
                assert response.status_code == 201 and "warning" not in response.headers, (
                    response.text
                )
        yield server


@pytest.fixture(scope="module")
def flags(cluster, tmp_path_factory):
    """Credentials of the picker's own service account, so that the manifests' RBAC is what is
    tested.
    """
    request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
    issued = cluster.http.post(
        "/api/v1/namespaces/default/serviceaccounts/manylora-picker/token", json=request
    )
    folder = tmp_path_factory.mktemp("account")
    (folder / "token").write_text(issued.json()["status"]["token"])
    (folder / "ca.crt").write_text(cluster.authority)
    return "--kube-api", cluster.url, "--kube-credentials", folder


def add_pod(cluster, name, address, app="manylora-replica", ready=True):
    spec = {"containers": [{"name": "server", "image": "manylora"}], "nodeName": "node"}
    metadata = {"name": name, "labels": {"app": app}}
    assert (
        cluster.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        ).status_code
        == 201
    )
    set_ready(cluster, name, address, ready)


def set_ready(cluster, name, address, ready):
    conditions = [{"type": "Ready", "status": str(ready)}]
    cluster.patch(f"{PODS}/{name}/status", {"status": {"podIP": address, "conditions": conditions}})


def expect(router, *endpoints):
    def members():
        return [replica["url"] for replica in router.http.get("/v1/placement").json()["replicas"]]

    wait_until(lambda: members() == [f"http://{endpoint}" for endpoint in endpoints])


def test_discovery_follows_the_pool_and_its_pods(cluster, flags):
    # Pods have loopback addresses and ports on which nothing listens.
    cluster.patch(POOL, {"spec": {"targetPorts": [{"number": 1}]}})
    add_pod(cluster, "one", "127.0.0.2")
    add_pod(cluster, "stranger", "127.0.0.9", app="other")
    with run_router(
        "--picker", "--grpc-port", 0, "--grpc-health-port", 0, "--pool-name", "manylora", *flags
    ) as router:
        expect(router, "127.0.0.2:1")
        add_pod(cluster, "two", "127.0.0.3", ready=False)
        add_pod(cluster, "three", "127.0.0.4")
        expect(router, "127.0.0.2:1", "127.0.0.4:1")
        set_ready(cluster, "two", "127.0.0.3", True)
        set_ready(cluster, "three", "127.0.0.4", False)
        expect(router, "127.0.0.2:1", "127.0.0.3:1")
        assert "deletionTimestamp" in cluster.http.delete(f"{PODS}/one").json()["metadata"]
        expect(router, "127.0.0.3:1")

        cluster.patch(POOL, {"spec": {"targetPorts": [{"number": 1}, {"number": 2}]}})
        expect(router, "127.0.0.3:1", "127.0.0.3:2")
        cluster.patch(
            f"{PODS}/two", {"metadata": {"annotations": {f"{GROUP}/active-ports": "2, 3"}}}
        )
        expect(router, "127.0.0.3:2")

        cluster.kill("kube-apiserver")
        wait_until(lambda: "Cannot watch" in router.log())
        expect(router, "127.0.0.3:2")
        cluster.start("kube-apiserver")
        add_pod(cluster, "four", "127.0.0.5")
        expect(router, "127.0.0.3:2", "127.0.0.5:1", "127.0.0.5:2")

        cluster.patch(POOL, {"spec": {"selector": {"matchLabels": {"app": "other"}}}})
        expect(router, "127.0.0.9:1", "127.0.0.9:2")
        cluster.http.delete(POOL)
        expect(router)
    assert router.process.returncode == 0


def test_a_selector_needs_no_pool_and_a_missing_permission_is_named(cluster, flags):
    add_pod(cluster, "lone", "127.0.0.7", app="lone")
    selection = "--endpoint-selector", "app=lone", "--endpoint-target-ports", "1"
    with run_router(*selection, *flags) as router:
        expect(router, "127.0.0.7:1")
    with run_router(*selection, "--pool-namespace", "kube-system", *flags) as router:
        wait_until(lambda: "Grant get, list and watch" in router.log())
        assert router.http.get("/health").status_code == 503
