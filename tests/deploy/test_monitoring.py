"""The shipped configuration, rules and dashboards, with a real Prometheus on a real cluster."""

import json
import math
import re
import shutil
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from types import SimpleNamespace

import pytest
import yaml

from tests.cluster.gpus import stand_in
from tests.cluster.jobs import mesh_job, present, small_job
from tests.cluster.meshes import OFTEN, SLOW, see_train
from tools.cluster import Cluster
from tools.processes import ROOT, free_port, until

PROMETHEUS, GRAFANA = ROOT / "deploy/prometheus", ROOT / "deploy/grafana"
WORKERS = ["w0", "w1", "w2"]
# In seconds.
SCRAPE = 0.25


def need(tool):
    if not shutil.which(tool):
        pytest.skip(f"{tool} not found; run `apt-get install prometheus`")


def promtool(*arguments):
    need("promtool")
    done = subprocess.run(
        ["promtool", *arguments], capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def load(path):
    return yaml.safe_load(path.read_text())


def rules():
    return [rule for group in load(PROMETHEUS / "alerts.yml")["groups"] for rule in group["rules"]]


def dashboard(name):
    return json.loads((GRAFANA / f"dashboards/{name}.json").read_text())


def metrics_in(text):
    return set(re.findall(r"\bregatta_\w+", text))


def install(name, folder, credentials):
    """A configuration and its rules as they would be in /etc/prometheus."""
    shutil.copy(PROMETHEUS / "alerts.yml", folder)
    text = (PROMETHEUS / name).read_text().replace("/etc/prometheus/credentials", str(credentials))
    (folder / name).write_text(text)
    return folder / name


class Prometheus:
    def __init__(self, cluster, credentials, targets):
        path = install("prometheus.yml", cluster.folder, credentials)
        config = load(path)
        config["global"] = {
            "scrape_interval": f"{SCRAPE * 1000:.0f}ms",
            "evaluation_interval": "1s",
        }
        for job in config["scrape_configs"]:
            job["static_configs"] = [{"targets": targets[job["job_name"]]}]
        path.write_text(json.dumps(config))
        self.address = f"127.0.0.1:{free_port()}"
        self.started = time.time()
        flags = [f"--web.listen-address={self.address}", f"--storage.tsdb.path={path.parent}/tsdb"]
        process = cluster.start("prometheus", "prometheus", f"--config.file={path}", *flags)
        process.expect("Server is ready")

    def get(self, path, **arguments):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(arguments)}"
        try:
            with direct.open(url, timeout=20) as page:
                return json.load(page)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{arguments}: {error.read().decode()}") from None

    def now(self, query):
        return self.get("query", query=query)["result"]

    def see(self, query):
        return until(lambda: self.now(query), query)

    def ever(self, query):
        """The labels of each series that has had a finite value."""
        span = {"start": self.started, "end": time.time(), "step": SCRAPE}
        found = self.get("query_range", query=query, **span)["result"]
        return [s["metric"] for s in found if any(math.isfinite(float(v)) for _, v in s["values"])]


def start(cluster):
    keys = cluster.folder / "keys"
    holders = ["--host=localhost", "--user=me", "--viewer=prometheus"]
    cluster.cli("credentials", keys, *holders, *(f"--worker={w}" for w in [*WORKERS, "gpu"]))
    cluster.env["REGATTA_CREDENTIALS"] = str(keys / "users/me")
    server = f"--credentials={keys}/server"
    targets = {
        "regatta-lighthouse": [cluster.start_lighthouse(server).addresses()[1]],
        "regatta-coordinator": [cluster.start_coordinator(server).addresses()[1]],
        "regatta-worker": [],
    }
    for name in WORKERS:
        http = f"127.0.0.1:{free_port()}"
        own = f"--credentials={keys}/workers/{name}"
        cluster.start_worker(name, own, SLOW, f"--http={http}", "--public-metrics").addresses()
        targets["regatta-worker"].append(http)
    prometheus = Prometheus(cluster, keys / "viewers/prometheus", targets)
    prometheus.see(f"sum(up) == {sum(map(len, targets.values()))}")
    return prometheus


def show_a_gpu(cluster, prometheus):
    """For a while, from a worker that Prometheus does not scrape."""
    own = f"--credentials={cluster.folder}/keys/workers/gpu"
    worker = cluster.start("gpu", *stand_in(cluster), "--id=gpu", "--plain", own)
    prometheus.see("regatta_gpu_utilization_ratio == 0.75")
    prometheus.see("regatta_gpu_memory_used_bytes / regatta_gpu_memory_bytes == 0.25")
    worker.kill()
    until(lambda: "gpu" not in cluster.workers(), "the GPU to go")


def await_fresh_phases(prometheus):
    """Workers' phases are sampled, so they lag. The first new sample may have begun already."""
    total = 'floor(100 * sum(regatta_worker_phase_seconds_total{worker="w0"}))'
    for _ in range(2):
        [series] = prometheus.see(total)
        prometheus.see(f"{total} > {series['value'][1]}")


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A mesh loses a worker and heals it, while a personalized job waits its turn. That one then
    runs, and both are cancelled."""
    need("prometheus")
    with Cluster(tmp_path_factory.mktemp("monitored")) as cluster:
        prometheus = start(cluster)
        show_a_gpu(cluster, prometheus)
        mesh = cluster.submit(mesh_job("diloco", checkpoint=OFTEN))
        see_train(cluster, mesh, *WORKERS)
        strategy = {"personalized": {"rounds": 10**6, "local_steps": 20}}
        personalized = cluster.submit(small_job(count=3, strategy=strategy))
        prometheus.see(
            "regatta_queue_oldest_seconds > 0 and on () regatta_job_checkpoint_round > 0"
        )

        about_victim = '{worker="w2"}'
        of_victim = until(lambda: prometheus.now(about_victim), "the victim's series")
        cluster.processes["w2"].kill()
        cluster.until(mesh, lambda status: "w2" not in present(status))
        prometheus.see("regatta_quorum_size == 2 and on () regatta_job_workers == 2")
        prometheus.see("regatta_lighthouse_members == 2 and on () up == 0")
        prometheus.see('ALERTS{alertname="RegattaTargetDown"}')
        await_fresh_phases(prometheus)
        left_by_victim = prometheus.now(about_victim)
        cluster.processes["w2"].start()
        see_train(cluster, mesh, *WORKERS)
        prometheus.see("regatta_quorum_size == 3 and on () regatta_mesh_heals_total > 0")

        cluster.cli("cancel", mesh)
        prometheus.see(f'changes(regatta_job_round{{job_id="{personalized}"}}[1m]) >= 3')
        cluster.cli("cancel", personalized)
        prometheus.see('regatta_jobs{state="cancelled"} == 2')
        yield SimpleNamespace(
            prometheus=prometheus,
            mesh=mesh,
            personalized=personalized,
            of_victim=of_victim,
            left_by_victim=left_by_victim,
        )


@pytest.mark.parametrize("name", ["cluster", "job"])
def test_every_dashboard_query_returns_data_with_the_labels_that_it_shows(history, name):
    lacking = []
    for panel in (panel for panel in dashboard(name)["panels"] if panel["type"] != "row"):
        assert panel["targets"]
        for target in panel["targets"]:
            query = target["expr"].replace("$__rate_interval", "2s")
            found = [
                labels
                for job_id in (history.mesh, history.personalized)
                for labels in history.prometheus.ever(query.replace("$job_id", job_id))
            ]
            text = json.dumps([target, panel["fieldConfig"], panel.get("transformations")])
            shown = set(re.findall(r'(?:\{\{|labels\.|(?:row|column)Field": ")(\w+)', text))
            if not found or not all(shown <= labels.keys() for labels in found):
                lacking.append((panel["title"], query, found))
            assert ("$job_id" in query) == (name == "job")
    assert not lacking


def query_of(title, job_id):
    [panel] = (panel for panel in dashboard("job")["panels"] if panel["title"] == title)
    query = panel["targets"][0]["expr"].replace("$job_id", job_id)
    return query.replace("$__rate_interval", "2m")


def test_the_job_dashboards_values_are_those_of_a_job_with_a_known_pace(tmp_path):
    """Each minute it commits 30 rounds of 1 MB, trains for 45 s and evaluates for 15."""
    of_job = 'job_id="j"'
    series = {
        f"regatta_job_round{{{of_job}}}": "0+30x20",
        f"regatta_job_total_rounds{{{of_job}}}": "2400x20",
        f"regatta_job_update_bytes{{{of_job}}}": "0+30000000x20",
        f"regatta_job_last_commit_timestamp_seconds{{{of_job}}}": "-2+60x20",
        f'regatta_job_phase_seconds_total{{{of_job},phase="training"}}': "0+45x20",
        f'regatta_worker_idle_seconds{{{of_job},worker="w"}}': "0+15x20",
        f"regatta_quorum_changes_total{{{of_job}}}": "0+3x20",
    }
    by_phase = f'{{{of_job},phase="training"}}'
    wanted = {
        "Progress": (f"{{{of_job}}}", 0.25),
        "Since the last commit": (f"{{{of_job}}}", 2),
        "Round time by phase": (by_phase, 1.5),
        "The job's time": (by_phase, 0.75),
        "Idle time": (f'{{{of_job},worker="w"}}', 0.25),
        "Updates sent": (f"{{{of_job}}}", 500_000),
        "Quorum changes and heals a minute": (f"{{{of_job}}}", 3),
    }
    checks = [
        {
            "expr": query_of(title, "j"),
            "eval_time": "20m",
            "exp_samples": [{"labels": labels, "value": value}],
        }
        for title, (labels, value) in wanted.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "values.yml").write_text(json.dumps({"tests": [test]}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "values.yml")


def test_the_job_dashboard_offers_both_jobs(history):
    [variable] = (v for v in dashboard("job")["templating"]["list"] if v["type"] == "query")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    offered = history.prometheus.get(f"label/{label}/values", **{"match[]": metric})
    assert set(offered) == {history.mesh, history.personalized}


def test_the_fault_shows(history):
    job = f'{{job_id="{history.mesh}"}}'
    for query in [
        f"regatta_quorum_size{job} == 2 and increase(regatta_quorum_changes_total{job}[5s]) > 0",
        f"regatta_quorum_size{job} == 3 and increase(regatta_mesh_heals_total{job}[1m]) > 0",
        'ALERTS{alertname="RegattaTargetDown", job="regatta-worker"}',
    ]:
        assert history.prometheus.ever(query), query
    assert history.prometheus.ever('ALERTS{alertstate="firing"}') == []


def test_the_rules_are_evaluated_on_series_that_exist(history):
    groups = history.prometheus.get("rules")["groups"]
    health = {rule["name"]: rule["health"] for group in groups for rule in group["rules"]}
    assert health == {rule["alert"]: "ok" for rule in rules()}
    for rule in rules():
        selectors = re.findall(r"\b(?:regatta_\w+|up\b)(?:\{.*?\})?", rule["expr"])
        assert selectors
        for selector in selectors:
            assert history.prometheus.ever(selector), selector


def test_a_departed_workers_series_end(history):
    names = {series["metric"]["__name__"] for series in history.of_victim}
    assert {"regatta_worker_info", "regatta_worker_phase_seconds_total"} <= names
    assert history.left_by_victim == []


def test_an_ended_jobs_series_end(history):
    query = '{__name__=~"regatta_.+", job_id=~".+"}'
    assert {labels["job"] for labels in history.prometheus.ever(query)} == {
        "regatta-coordinator",
        "regatta-lighthouse",
    }
    until(lambda: not history.prometheus.now(query), "the jobs' series to end", 20)


def test_each_alert_fires_when_it_should_and_not_otherwise():
    assert "SUCCESS" in promtool("test", "rules", PROMETHEUS / "alerts_test.yml")
    tests = load(PROMETHEUS / "alerts_test.yml")["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == {
        rule["alert"] for rule in rules()
    }


def test_the_runbook_has_a_section_for_each_alert():
    headings = re.findall(r"^### (Regatta\w+)$", (ROOT / "docs/monitoring.md").read_text(), re.M)
    assert headings == [rule["alert"] for rule in rules()]


def test_the_configuration_for_compose_differs_only_in_its_targets(tmp_path):
    def settings(name):
        config = load(PROMETHEUS / name)
        for job in config["scrape_configs"]:
            assert job.pop("static_configs", None) or job.pop("dns_sd_configs")
        return config

    assert settings("compose.yml") == settings("prometheus.yml")
    for name in ("ca.crt", "token"):
        (tmp_path / name).touch()
    for name in ("compose.yml", "prometheus.yml"):
        report = promtool("check", "config", install(name, tmp_path, tmp_path))
        assert f"{len(rules())} rules found" in report


@pytest.mark.parametrize("name", ["cluster", "job"])
def test_panels_have_a_place_each_and_the_provisioned_source(name):
    [source] = load(GRAFANA / "provisioning/datasources/regatta.yml")["datasources"]
    interval = load(PROMETHEUS / "prometheus.yml")["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == interval
    board = dashboard(name)
    [chooser] = (v for v in board["templating"]["list"] if v["type"] == "datasource")
    assert chooser["query"] == source["type"]
    cells = []
    for panel in board["panels"]:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        assert x + width <= 24
        cells += [(x + i, y + j) for i in range(width) for j in range(height)]
        assert panel["type"] == "row" or panel["datasource"]["uid"] == f"${{{chooser['name']}}}"
    assert len(set(cells)) == len(cells)
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
