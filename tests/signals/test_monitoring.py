"""deploy/monitoring and the traces, against the real programs that `make slow` installs."""

import contextlib
import itertools
import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.postgres import free_port
from tests.support.server import wait_until
from tests.support.tenant_fleet import ask, tenant_fleet

pytestmark = pytest.mark.slow

MONITORING = Path(__file__).parents[2] / "deploy/monitoring"
VARIABLES = {"$job": "manylora", "$adapter": ".*", "$__rate_interval": "1m"}
ALERTS = {
    "Down": ('up{job="manylora"}', "1x40", "0x40"),
    "NoReplica": ("manylora:router_replica_up", "1x40", "0x40"),
    "EngineStalled": ("manylora:engine_stalled_seconds", "5x40", "0+60x40"),
    "Shedding": ("manylora:router_shed_total", "7x40", "0+5x40"),
    "SlowFirstToken": ('vllm:time_to_first_token_seconds_bucket{le="5.0"}', "0+59x40", "0+9x40"),
    "Preempting": ("vllm:num_preemptions_total", "0+1x40", "0+60x40"),
    "RegistryAway": ("manylora:registry_up", "1x40", "0x40"),
    "AdapterFailing": ("manylora:adapter_errors_total", "0+1x40", "0+9x40"),
    "AdapterRefused": ("manylora:adapter_load_failures_total", "1x40", "_x35 1x5"),
    "AdaptersThrashing": ("manylora:router_adapter_misses_total", "0+9x40", "0+90x40"),
    "DigestConflict": ("manylora:router_digest_conflicts", "0x37 1x3", "1x40"),
    "ReplicaBehind": ("manylora:router_replica_changes_behind", "0x37 1x3", "1x40"),
}
"""Each alert's series, with a value for each minute when all is well, and when it should fire."""
STEADY = {
    "manylora:router_hit_rate": "1x40",
    "manylora:router_adapter_hits_total": "0+60x40",
    "manylora:adapter_requests_total": "0+60x40",
    'vllm:time_to_first_token_seconds_bucket{le="10.0"}': "0+60x40",
    'vllm:time_to_first_token_seconds_bucket{le="+Inf"}': "0+60x40",
}


def program(name):
    assert shutil.which(name), f"{name} is not on PATH; `make slow` installs it."
    return name


def test_each_alert_fires_for_its_own_cause_alone(tmp_path):
    groups = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    names = [rule["alert"] for group in groups for rule in group["rules"]]
    assert names == [f"Manylora{name}" for name in ALERTS]
    healthy = STEADY | {series: well for series, well, _ in ALERTS.values()}
    cases = [(healthy, [])]
    for name, (series, _, ill) in ALERTS.items():
        cases.append((healthy | {series: ill}, [f"Manylora{name}"]))
    again = {"manylora:adapter_load_failures_total": "1x35 2x4"}
    cases.append((healthy | again, ["ManyloraAdapterRefused"]))
    tests = [_rule_test(*case) for case in cases]
    file = tmp_path / "tests.yaml"
    file.write_text(yaml.dump({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": tests}))
    subprocess.run([program("promtool"), "test", "rules", file], check=True)


def _rule_test(inputs, firing):
    query = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "39m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
    }
    series = [{"series": name, "values": values} for name, values in inputs.items()]
    return {"interval": "1m", "input_series": series, "promql_expr_test": [query]}


@contextlib.contextmanager
def prometheus(router, replica, folder):
    """Runs deploy's config. The pods that Kubernetes would list are given by hand."""
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    [job] = config["scrape_configs"]
    del job["kubernetes_sd_configs"]
    (folder / "key").write_text("operator")
    job["authorization"]["credentials_file"] = str(folder / "key")
    job["static_configs"] = []
    for server, app, port in (router, "picker", "metrics"), (replica, "replica", "http"):
        pod = {"name": app, "label_app": f"manylora-{app}", "container_port_name": port}
        labels = {f"__meta_kubernetes_pod_{name}": value for name, value in pod.items()}
        target = server.url.removeprefix("http://")
        job["static_configs"].append({"targets": [target], "labels": labels})
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), f"--web.listen-address={address}"]
    command += [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    transport = httpx.HTTPTransport(retries=8)  # until it listens
    with subprocess.Popen(command) as process:
        try:
            yield httpx.Client(base_url=f"http://{address}/api/v1", transport=transport)
        finally:
            process.terminate()


@contextlib.contextmanager
def trace_viewer(folder):
    """Runs otel-tui in a terminal. Yields its two endpoints, and a way to type and read."""
    tmux = [program("tmux"), "-u", "-S", folder / "tmux"]
    grpc, http = free_port(), free_port()
    viewer = [program("otel-tui"), "--host=127.0.0.1", f"--grpc={grpc}", f"--http={http}"]
    viewer.append("--disable-internal-metrics")
    subprocess.run([*tmux, "new-session", "-d", "-x", "240", "-y", "90", *viewer], check=True)

    def screen(*keys):
        subprocess.run([*tmux, "send-keys", *keys], check=True)
        return subprocess.check_output([*tmux, "capture-pane", "-p"], text=True)

    try:
        wait_until(lambda: "Traces" in screen())
        yield f"grpc://127.0.0.1:{grpc}", f"http://127.0.0.1:{http}/v1/traces", screen
    finally:
        subprocess.run([*tmux, "kill-server"])


def test_a_collector_joins_the_routers_span_with_the_replicas(tiny_llama, tiny_adapters, tmp_path):
    with trace_viewer(tmp_path) as (*traces, screen):
        with tenant_fleet(tiny_llama, tiny_adapters, tmp_path, traces=traces) as (router, _):
            assert ask(router, "acme", "shared").is_success
        wait_until(lambda: "manylora-router" in screen() and re.search(r"manylora +\d", screen()))
        screen("Down", "Enter")
        wait_until(lambda: "Timeline" in screen())
        rows = re.findall(r"^││( *└?)[▼ ](\w+)", screen(), re.M)
    tree = [(len(indent), name) for indent, name in rows if name not in ("Spans", "place_adapter")]
    phases = [(3, "queue"), (3, "prefill"), (3, "decode")]
    assert tree == [(0, "POST"), (1, "POST"), (2, "load_adapter"), (2, "llm_request"), *phases]


def test_prometheus_has_data_for_every_query_of_the_dashboard(tiny_llama, tiny_adapters, tmp_path):
    dashboard = (MONITORING / "dashboard.json").read_text()
    for name, value in VARIABLES.items():
        dashboard = dashboard.replace(name, value)
    panels = json.loads(dashboard)["panels"]
    empty = {target["expr"] for panel in panels for target in panel.get("targets", ())}
    assert len(empty) > 30
    numbers = itertools.count()

    def has_data(expression):
        answer = api.get("/query", params={"query": expression})
        assert answer.status_code in (200, 503), answer.text
        results = answer.json()["data"]["result"] if answer.is_success else []
        return any(math.isfinite(float(result["value"][1])) for result in results)

    def work_and_look():
        fresh = f"acme/copy-{next(numbers)}"
        (source / fresh).symlink_to(source / "shared")  # so that loads go on
        for model in "shared", "base", "acme/broken", fresh:
            ask(router, "acme", model)
        empty.difference_update(list(filter(has_data, empty)))
        return not empty

    source = tmp_path / "source"
    with (
        tenant_fleet(tiny_llama, tiny_adapters, tmp_path) as (router, replica),
        prometheus(router, replica, tmp_path) as api,
    ):
        with contextlib.suppress(AssertionError):
            wait_until(work_and_look)
        assert list(itertools.filterfalse(has_data, empty)) == []
        assert "shared" in api.get("/label/adapter_name/values").json()["data"]
        groups = api.get("/rules").json()["data"]["groups"]
        assert "err" not in {rule["health"] for group in groups for rule in group["rules"]}
