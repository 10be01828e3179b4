"""The chart, against a real control plane. The pods that it makes then run the real programs."""

import http.client
import socket

import pytest
import yaml

from tests.cluster.jobs import make_images, mesh_job, small_job
from tests.deploy.kubernetes import CHART, ControlPlane, Kubelet, helm, selects
from tests.deploy.sandbox import documented, get, run, sandboxed, stop, trusting
from tools.processes import BIN, until

GPUS = {
    "t4": "Tesla-T4",
    "a10g": "NVIDIA-A10G",
    "a100": "NVIDIA-A100-SXM4-80GB",
    "h100": "NVIDIA-H100-80GB-HBM3",
}
PLACEMENT = {
    "env": [{"name": "TZ", "value": "UTC"}],
    "podAnnotations": {"example.org/team": "vision"},
    "nodeSelector": {"zone": "b"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "priorityClassName": "training",
}
EVERYTHING = {
    "images": {"tag": "next", "pullPolicy": "Always", "pullSecrets": ["pull"]},
    "serverSecret": "servers",
    "mutualTls": True,
    "graceSeconds": 1000000,
    "mesh": {"enabled": True},
    "coordinator": PLACEMENT
    | {
        "storage": {"existingClaim": "old"},
        "service": {"type": "LoadBalancer", "annotations": {"example.org/internal": "true"}},
    },
    "lighthouse": PLACEMENT | {"address": "hub.example.org:29510", "service": {"type": "NodePort"}},
    "worker": PLACEMENT
    | {
        "replicas": 2,
        "runtimeClassName": "nvidia",
        "allowTorchScript": True,
        "state": {"className": "fast"},
        "data": {"persistentVolumeClaim": {"claimName": "data", "readOnly": True}},
        "dataPerWorker": True,
    },
    "pools": {
        "t4": {"replicas": 0},
        "a10g": {"state": {"persistent": False}, "allowTorchScript": False, "secret": "own"},
        "h100": {"data": {"csi": {"driver": "example.org"}}},
        "l4": {"gpuLabel": "accelerator", "gpuProducts": ["l4"], "labels": {"site": "a: b"}},
    },
    "disruptionBudget": {"maxUnavailable": "25%"},
}


def render(folder, values=None, namespace="default"):
    text = helm(folder, "template", "regatta", CHART, "--namespace", namespace, values=values)
    return {(it["kind"], it["metadata"]["name"]): it for it in yaml.safe_load_all(text) if it}


def pod_of(manifests, name):
    return manifests["StatefulSet", f"regatta-{name}"]["spec"]["template"]["spec"]


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as running:
        running.start()
        yield running


def install(plane, namespace, values):
    plane.namespace(namespace)
    return helm(plane.folder, "install", "regatta", CHART, "--namespace", namespace, values=values)


def test_the_chart_passes_lint_and_has_our_version(tmp_path):
    helm(tmp_path, "lint", "--strict", CHART, values=EVERYTHING)
    version = run(BIN / "coordinator", "--version").split()[1]
    image = pod_of(render(tmp_path), "coordinator")["containers"][0]["image"]
    assert image == f"regatta-server:{version}"


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"pools": {"a100": {"replica": 2}}}, "replica"),
        ({"pools": {"a100": {"replicas": -1}}}, "replicas"),
        ({"pools": {"a100": {"labels": {"pool": "h100"}}}}, "pool"),
        ({"pools": {"coordinator": {"replicas": 1}}}, "coordinator"),
        ({"pools": {"x" * 50: {"replicas": 1}}}, "52 characters"),
        ({"pools": {"cpu": {"replicas": 1, "dataPerWorker": True}}}, "no volume"),
        ({"worker": {"resources": {"requests": {"cpu": None}}}}, "cpu"),
        ({"lighthouse": {"heartbeatTimeout": "5"}}, "heartbeatTimeout"),
        ({"worker": {"minRows": -1}}, "minRows"),
        ({"mesh": True}, "mesh"),
    ],
)
def test_bad_values_are_refused(values, complaint, tmp_path):
    assert complaint in helm(tmp_path, "template", "regatta", CHART, values=values, code=1)


def test_a_pool_overrides_what_workers_have_in_common(tmp_path):
    manifests = render(tmp_path, EVERYTHING)
    assert ("StatefulSet", "regatta-t4") not in manifests
    for name, overridden in (("a10g", True), ("a100", False)):
        pod = pod_of(manifests, name)
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        assert ("--allow-torchscript" not in pod["containers"][0]["args"]) == overridden
        assert ("state" in volumes) == overridden
        assert (volumes["credentials"]["secret"]["secretName"] == "own") == overridden
        assert [toleration["key"] for toleration in pod["tolerations"]] == [
            "spot",
            "nvidia.com/gpu",
        ]
        assert "--grace=1000000s" in pod["containers"][0]["args"]
        assert pod["terminationGracePeriodSeconds"] == 1000005
    assert "limits" not in pod_of(manifests, "cpu")["containers"][0]["resources"]


def test_only_a_mesh_opens_ports_and_then_behind_a_policy(tmp_path):
    for enabled in (False, True):
        manifests = render(tmp_path, {"mesh": {"enabled": enabled}, "worker": {"replicas": 1}})
        assert ("--open-mesh" in pod_of(manifests, "t4")["containers"][0]["args"]) == enabled
        assert (("NetworkPolicy", "regatta-worker") in manifests) == enabled
        assert "--open-mesh" not in pod_of(manifests, "coordinator")["containers"][0]["args"]


def test_a_site_keeps_its_floor_and_its_login_unless_its_pool_says_otherwise(tmp_path):
    pools = {"cpu": {"minRows": 0, "lendHubLogin": True}, "a100": {"minRows": 1000000}}
    manifests = render(tmp_path, {"worker": {"replicas": 1}, "pools": pools})
    for name, floor in (("t4", 10), ("cpu", 0), ("a100", 1000000)):
        arguments = pod_of(manifests, name)["containers"][0]["args"]
        assert {f"--min-rows={floor}", "--data-dir=/data"} <= set(arguments)
        assert ("--lend-hub-login" in arguments) == (name == "cpu")


def test_a_lighthouse_on_a_lost_node_leaves_its_service(tmp_path):
    manifests = render(tmp_path)
    assert "publishNotReadyAddresses" not in manifests["Service", "regatta-lighthouse"]["spec"]
    assert manifests["Service", "regatta-coordinator"]["spec"]["publishNotReadyAddresses"]


@pytest.mark.long
def test_the_api_server_takes_every_object_without_a_warning(plane):
    plane.namespace("strict")
    for values in ({}, EVERYTHING):
        manifests = render(plane.folder, values, "strict")
        for manifest in manifests.values():
            assert plane.try_out(manifest)["kind"] == manifest["kind"]

    pod_of(manifests, "a100")["hostIPC"] = True
    with pytest.raises(ValueError, match="PodSecurity"):
        plane.try_out(manifests["StatefulSet", "regatta-a100"])
    pod_of(manifests, "h100")["gracePeriod"] = 1
    with pytest.raises(ValueError, match="unknown field"):
        plane.try_out(manifests["StatefulSet", "regatta-h100"])


@pytest.mark.long
def test_each_pool_lands_on_its_own_gpus_and_survives_an_upgrade(plane):
    for name, product in [("cpu", None), *GPUS.items()]:
        room = {
            "cpu": "16",
            "memory": "64Gi",
            "pods": "20",
            "nvidia.com/gpu": "1" if product else "0",
        }
        node = {
            "metadata": {"name": name, "labels": {"nvidia.com/gpu.product": product or "none"}},
            "spec": {"taints": [{"key": "nvidia.com/gpu", "effect": "NoSchedule"}] * bool(product)},
            "status": {"capacity": room, "allocatable": room},
        }
        plane.call("/api/v1/nodes", node)
    assert "No pool has workers" in install(plane, "pools", {})

    values = {"worker": {"replicas": 1, "state": {"persistent": False}}}
    values["pools"] = {"h100": {"replicas": 2}}
    notes = helm(plane.folder, "upgrade", "regatta", CHART, "--namespace=pools", values=values)
    assert "No pool has workers" not in notes

    def nodes():
        pods = plane.pods("pools", 8)
        if all(pod["status"].get("conditions") for pod in pods.values()):
            return {name: pod["spec"].get("nodeName") for name, pod in pods.items()}
        return None

    placed = until(nodes, "the scheduler")
    for name in ("cpu", "t4", "a10g", "a100"):
        assert placed[f"regatta-{name}-0"] == name
    assert {placed["regatta-h100-0"], placed["regatta-h100-1"]} == {"h100", None}

    def covered():
        budgets = plane.objects("pools", "poddisruptionbudgets", "/apis/policy/v1")
        status = budgets["regatta-worker"]["status"]
        return (status["expectedPods"], status["desiredHealthy"]) == (6, 5)

    until(covered, "a budget of one for the six workers")


@pytest.fixture(scope="module")
def release(plane):
    """Its pods, Services and PodMonitors. The API server does not know the last kind."""
    cpu = {
        "replicas": 2,
        "resources": {"requests": {"cpu": "500m"}},
        "labels": {"site": "a"},
        "data": {"persistentVolumeClaim": {"claimName": "data"}},
        "dataPerWorker": True,
    }
    values = {"mutualTls": True, "mesh": {"enabled": True}, "pools": {"cpu": cpu}}
    install(plane, "real", values)
    manifests = render(plane.folder, values | {"podMonitor": {"enabled": True}})
    monitors = [it for (kind, _), it in manifests.items() if kind == "PodMonitor"]
    return plane.pods("real", 4), plane.objects("real", "services"), monitors


def scrape(kubelet, monitor, pod):
    """As the Prometheus Operator would have it done."""
    [endpoint] = monitor["spec"]["podMetricsEndpoints"]
    name = pod["metadata"]["name"]
    host, port = kubelet.addresses[name], kubelet.ports[name][endpoint["port"]]
    if endpoint["scheme"] == "http":
        return get(f"http://{host}:{port}{endpoint['path']}")[1]

    def file(selector):
        return kubelet.secret_folders[selector["name"]] / selector["key"]

    tls = endpoint["tlsConfig"]
    token = file(endpoint["authorization"]["credentials"]).read_text().strip()
    connection = http.client.HTTPConnection(host, port)
    with trusting(file(tls["ca"]["secret"])).wrap_socket(
        socket.create_connection((host, port), 10), server_hostname=tls["serverName"]
    ) as connection.sock:
        connection.request("GET", endpoint["path"], headers={"Authorization": f"Bearer {token}"})
        return connection.getresponse().read().decode()


@pytest.mark.long
def test_the_pods_pass_their_probes_train_and_are_scraped(release, tmp_path):
    pods, services, monitors = release
    with sandboxed(tmp_path) as sandbox:
        cluster = sandbox.cluster
        options = documented("coordinator credentials credentials --host regatta")[3:]
        cluster.cli("credentials", tmp_path / "credentials", *options)
        sandbox.use(tmp_path / "credentials/admins/admin")
        folders = {}
        for name in ("regatta-server", "regatta-worker", "regatta-viewer"):
            source = documented(f"kubectl create secret generic {name}")[-1]
            folders[name] = tmp_path / source.removeprefix("--from-file=")
        kubelet = Kubelet(sandbox, services, folders)

        data = kubelet.claims["data"] = sandbox.folder()
        ids = ["regatta-cpu-0", "regatta-cpu-1"]
        for name in ids:
            make_images(data / name / "images", 40)
        run("chmod", "-R", "a+rX", data)

        def passes(kind, pod):
            sandbox.wait(lambda: kubelet.probe(pod, kind), f"{pod['metadata']['name']}'s {kind}")

        # Each is alive before those that it needs are there, and none is ready only with a job.
        [lighthouse] = [name for name in pods if "lighthouse" in name]
        for name in (*ids, "regatta-coordinator-0", lighthouse):
            assert pods[name]["spec"]["enableServiceLinks"] is False
            kubelet.start(pods[name])
            passes("startupProbe", pods[name])
            assert kubelet.probe(pods[name], "livenessProbe")
            assert kubelet.probe(pods[name], "readinessProbe") == (name == lighthouse)
        for pod in pods.values():
            passes("readinessProbe", pod)
        for name, service in services.items():
            for pod in (pod for pod in pods.values() if selects(service["spec"]["selector"], pod)):
                own = {
                    it["name"]: it["containerPort"] for it in pod["spec"]["containers"][0]["ports"]
                }
                assert all(
                    own[it["targetPort"]] == it["port"] for it in service["spec"]["ports"]
                ), name

        local = small_job(
            data={"idx": {"path": "images"}, "partition": {"local": {}}},
            strategy={"personalized": {"rounds": 1, "local_steps": 1}},
            workers={"ids": ids, "labels": {"pool": "cpu", "site": "a"}},
        )
        cluster.train(local)
        # A job's private state is on its workers' claims, until the job is deleted.
        endless = {"personalized": {"rounds": 10**6, "local_steps": 1}}
        job_id = cluster.submit(local | {"strategy": endless})
        cluster.reach(job_id, 1)
        cluster.cli("cancel", job_id)
        kept = [kubelet.claims[f"state-{it}"] / f"worker/{it}.private/{job_id}" for it in ids]
        assert all(any(folder.iterdir()) for folder in kept)
        cluster.cli("delete", job_id)
        sandbox.wait(lambda: not any(folder.exists() for folder in kept), "its files to go")
        assert cluster.train(mesh_job("ddp", 5, count=2)).summary["samples"] > 0

        for pod in pods.values():
            [monitor] = [
                it for it in monitors if selects(it["spec"]["selector"]["matchLabels"], pod)
            ]
            assert "regatta_build_info" in scrape(kubelet, monitor, pod)

        # A new pod has only its claim from the old one.
        stop(cluster.processes["regatta-coordinator-0"])
        kubelet.start(pods["regatta-coordinator-0"])
        passes("readinessProbe", pods["regatta-coordinator-0"])
        assert cluster.cli("list").stdout.count("succeeded") == 2
