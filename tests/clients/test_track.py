"""`regatta track`, against MLflow's local store, W&B's offline mode and a running TensorBoard."""

import json
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest

from tests.cluster.jobs import small_job
from tools.cluster import Cluster
from tools.processes import ROOT, free_port, until

TOOLS = ROOT / ".env-track/bin"
pytestmark = pytest.mark.skipif(not TOOLS.exists(), reason="`./dev test` installs the trackers")
TAGS = {
    "train/loss": lambda line: line["train_loss"],
    "train/lr": lambda line: line["train_metrics"]["lr"],
    "eval/f1": lambda line: line["eval"]["metrics"]["f1"],
    "client_1/loss": lambda line: line["eval"]["clients"][1]["loss"],
    "client_0/train_loss": lambda line: line["updates"][0]["train_loss"],
}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as fresh:
        fresh.env |= {
            "HOME": str(tmp_path),
            "PYTHONPATH": str(ROOT / "clients/python/src"),
            "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "WANDB_MODE": "offline",
            "WANDB_DIR": str(tmp_path),
            "WANDB_ERROR_REPORTING": "false",
        }
        yield fresh


def job_of(rounds):
    strategy = {"personalized": {"rounds": rounds, "trust": {"uniform": {}}}}
    return small_job(strategy=strategy, evaluation={"metrics": ["f1"]}, checkpoint={"keep": 9})


def start_tracking(cluster, *arguments):
    command = ["env", "-C", cluster.folder, TOOLS / "python", "-m", "regatta", "track", *arguments]
    return cluster.start(cluster.fresh_path("track").name, *command)


def stored_by(cluster, tool):
    command = [TOOLS / "python", ROOT / "tests/clients/read_trackers.py", tool]
    done = subprocess.run(
        command, capture_output=True, env=cluster.env, cwd=cluster.folder, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


class Board:
    def __init__(self, cluster, logdir, *flags):
        self.port = free_port()
        logdir.mkdir(exist_ok=True)
        flags = [f"--port={self.port}", "--host=127.0.0.1", "--reload_interval=1", *flags]
        cluster.start("board", TOOLS / "tensorboard", f"--logdir={logdir}", *flags)

    def curve(self, run, tag):
        query = urllib.parse.urlencode({"run": run, "tag": tag})
        url = f"http://127.0.0.1:{self.port}/data/plugin/scalars/scalars?{query}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(url, timeout=10) as answer:
            return [point[1:] for point in json.load(answer)]
        return []

    def see(self, run, lines, tags=TAGS):
        for tag in tags:
            until(lambda tag=tag: matches(self.curve(run, tag), lines, tag), tag)


def matches(curve, lines, tag):
    wanted = [number for line in lines for number in (line["round"], TAGS[tag](line))]
    return [number for point in curve for number in point] == pytest.approx(wanted, rel=1e-6)


def test_all_three_follow_a_job_through_a_restart_a_rollback_and_a_retuning(cluster):
    coordinator = cluster.start_coordinator()
    cluster.start_workers(2, "--duty-cycle=0.2")
    board = Board(cluster, cluster.folder / "logs")
    job_id = cluster.submit(job_of(10**6))
    cluster.reach(job_id, 4)
    cluster.cli("pause", job_id)
    tracker = start_tracking(cluster, "small", "--tensorboard=logs", "--mlflow", "--wandb")
    first = cluster.download(job_id).rounds
    board.see(job_id, first, ["train/loss"] if first[-1]["eval"] else [])
    until(lambda: len(board.curve(job_id, "train/loss")) >= len(first) - 1, "the live curve")

    # Two rounds are lost, and are trained again at another rate.
    coordinator.kill()
    for line in first[-2:]:
        (cluster.state / f"jobs/{job_id}/round-{line['round']:06d}.safetensors").write_bytes(b"")
    coordinator.start()
    coordinator.addresses()
    changes = [
        f"--set=strategy.personalized.rounds={len(first) + 3}",
        "--set=optimizer.adam.lr=0.001",
    ]
    cluster.cli("resume", job_id, *changes)
    lines = cluster.finish(job_id).rounds
    assert lines[len(first) - 2]["train_loss"] != first[-2]["train_loss"]
    assert tracker.wait(120) == 0, tracker.output()

    board.see(job_id, lines)
    for tool in ("mlflow", "wandb"):
        withdrawn, kept = sorted(stored_by(cluster, tool), key=lambda run: not run["withdrawn"])
        assert withdrawn["withdrawn"] and not kept["withdrawn"]
        assert all(matches(kept["curves"][tag], lines, tag) for tag in TAGS)
        assert "0.001" in json.dumps(kept["settings"])


def test_tracking_an_extended_job_again_repeats_no_point(cluster):
    cluster.start_coordinator()
    cluster.start_workers(2)
    board = Board(cluster, cluster.folder / "logs", "--load_fast=false")
    job_id = cluster.submit(job_of(3))
    for rounds in (3, 6):
        cluster.cli("resume", job_id, f"--set=strategy.personalized.rounds={rounds}", code=None)
        tracker = start_tracking(cluster, job_id, "--tensorboard=logs", "--mlflow")
        assert tracker.wait(120) == 0, tracker.output()
        lines = cluster.download(job_id).rounds
        board.see(job_id, lines)
    [run] = stored_by(cluster, "mlflow")
    assert all(matches(run["curves"][tag], lines, tag) for tag in TAGS) and len(lines) == 6
    length = "strategy.personalized.rounds"
    assert (run["settings"][length], run["settings"][f"{length}.changed_1"], run["state"]) == (
        "3",
        "6",
        "FINISHED",
    )


@pytest.mark.parametrize("fast", ["true", "false"])
def test_a_running_tensorboard_sees_results_that_are_exported_again(cluster, fast):
    cluster.start_coordinator()
    cluster.start_workers(2)
    out = cluster.folder / "logs/out"
    board = Board(cluster, out.parent, f"--load_fast={fast}")
    results = cluster.train(job_of(9))
    for rounds in (3, 9):
        cluster.cli("download", results.summary["id"], "--out", out, f"--round={rounds}")
        cluster.cli("tensorboard", out)
        board.see("out", results.rounds[:rounds])
    assert [file.stat().st_size > 0 for file in sorted(out.glob("*tfevents*"))] == [False, True]


def test_a_folder_of_results_needs_no_coordinator_and_its_names_stay_text(cluster):
    out = cluster.folder / "it's here"
    cluster.cli("run", cluster.write(job_of(2)), "--out", out)
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    for line in lines:
        line["train_metrics"] |= {"../top@5": 1, "../top#5": 2}
    (out / "metrics.jsonl").write_text("".join(json.dumps(line) + "\r\n" for line in lines))
    tracker = start_tracking(cluster, out, "--mlflow")
    assert tracker.wait(120) == 0, tracker.output()
    [run] = stored_by(cluster, "mlflow")
    assert matches(run["curves"]["eval/f1"], lines, "eval/f1")
    assert sorted(curve[0][1] for name, curve in run["curves"].items() if "top" in name) == [1, 2]


def test_a_missing_tool_library_or_job_is_named(cluster):
    cluster.start_coordinator()
    job_id = cluster.submit(small_job())
    for arguments, code, text in (
        ([job_id], 2, "name a tool"),
        ([job_id, "--wandb"], 1, 'pip install "regatta-train[wandb]"'),
        (["nothing", "--wandb"], 1, "there is no job"),
    ):
        process = cluster.start(
            cluster.fresh_path("track").name, sys.executable, "-m", "regatta", "track", *arguments
        )
        assert process.wait() == code and text in process.output()
