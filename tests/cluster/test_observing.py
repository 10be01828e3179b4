"""The status page, logs and TensorBoard files."""

import json
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.request

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.cluster.jobs import endless_job, small_job
from tools.processes import BIN, until

MARKUP = "<img src=x onerror=\"document.title='run'\">"


def open_page(cluster, fragment=""):
    """The document once its script has run. A screenshot is left in the cluster's folder."""
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--virtual-time-budget=900", "--window-size=1200,1180"]
    # It can reach nothing but the coordinator.
    flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += [f"--user-data-dir={cluster.folder}/browser", "--enable-logging=stderr"]
    flags += ["--dump-dom", f"--screenshot={cluster.folder}/page.png"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    url = f"http://{cluster.processes['coordinator'].addresses()[1]}/#{fragment}"
    done = subprocess.run(
        [browser, *flags, url], capture_output=True, text=True, timeout=120, check=True
    )
    assert "CONSOLE" not in done.stderr
    return done.stdout


def section(page, name):
    return re.search(rf'<section id="{name}".*?</section>', page, re.S)[0]


def test_the_page_shows_curves_a_lost_worker_the_quorum_and_trust(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(3)
    strategy = {"personalized": {"rounds": 10**6, "local_steps": 300, "trust": {"weights": {}}}}
    job_id = cluster.submit(small_job(count=3, strategy=strategy, name=MARKUP))
    queued = cluster.submit(small_job(workers={"devices": ["H100"]}))
    cluster.reach(job_id, 3)
    until(
        lambda: (
            '"training"'
            in cluster.scrape("coordinator", f"/api/jobs/{job_id}").split('"timeline"')[1]
        ),
        "a sample",
    )
    workers[1].kill()
    status = cluster.until(job_id, lambda s: "w1" in s["waiting_for"] and not s["quorum"]["formed"])
    until(lambda: '["failed",' in cluster.scrape("coordinator", f"/api/jobs/{job_id}"), "a sample")
    status = cluster.status(job_id)

    page = open_page(cluster)
    assert "<title>Regatta</title>" in page and "<img" not in page
    assert "&lt;img src=x" in section(page, "job") and "Waiting for" in section(page, "job")
    assert queued in section(page, "jobs") and "H100" in section(page, "jobs")
    curves = re.findall(r'<polyline class="(\w+)" points="([^"]+)"', section(page, "loss"))
    assert [tone for tone, _ in curves] == ["training", "test"]
    assert len(curves[0][1].split()) == status["round"]
    accuracy = re.search(r"test ([\d.]+)%", section(page, "accuracy"))[1]
    assert float(accuracy) == pytest.approx(100 * status["eval"]["accuracy"], abs=0.06)
    assert "w1: failed for" in section(page, "timeline") and ": training for" in page
    assert "not formed" in page and "w1 closed its connection" in section(page, "quorum")
    shown = re.findall(r"takes ([\d.]+) from", section(page, "trust"))
    assert list(map(float, shown)) == pytest.approx(
        [share for row in status["trust"] for share in row], abs=6e-4
    )
    assert not re.search(r'(src|href)="(https?:)?//', page)
    assert "H100" in section(open_page(cluster, queued), "job")


def test_the_page_changes_nothing_and_answers_only_to_this_machines_names(cluster):
    address = cluster.start_coordinator().addresses()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path, method, host, code in (
        ("/api/cluster", "POST", address, 404),
        ("/api/jobs/none", "GET", address, 404),
        ("/../regatta.db", "GET", address, 404),
        ("/api/cluster", "GET", "elsewhere.example", 403),
    ):
        request = urllib.request.Request(
            f"http://{address}{path}", b"", {"Host": host}, method=method
        )
        with pytest.raises(urllib.error.HTTPError) as refusal:
            direct.open(request, timeout=10)
        assert refusal.value.code == code


def test_a_long_jobs_curve_is_thinned_and_ends_at_its_last_round(cluster):
    cluster.start_coordinator()
    cluster.start_workers(1)
    job = small_job(401, 1, fedavg={"local_steps": 1}, evaluation={"every_rounds": 0})
    job_id = cluster.train(job).summary["id"]
    points = json.loads(cluster.scrape("coordinator", f"/api/jobs/{job_id}"))["rounds"]
    assert [point["round"] for point in points] == list(range(1, 402, 2))


def test_logs_name_the_job_worker_and_round_and_can_be_followed_for_one_worker(cluster):
    json_logs = "--log-format=json"
    serve = ["serve", f"--listen={cluster.address}", f"--state-dir={cluster.state}", json_logs]
    coordinator = cluster.start("coordinator", BIN / "coordinator", *serve)
    workers = cluster.start_workers(2, json_logs)
    job_id = cluster.submit(endless_job())
    follow = ["logs", job_id, "--worker=w1", "--follow", "--json"]
    follower = cluster.start("follower", BIN / "coordinator", *follow)
    follower.expect("joined")
    cluster.reach(job_id, 2)

    def fail_a_task():
        # A trainer that dies between two tasks fails neither.
        os.kill(until(workers[1].trainer, "a trainer"), 9)
        cluster.reach(job_id, cluster.status(job_id)["round"] + 2)
        return cluster.events(job_id, "task_failed")

    until(fail_a_task, "a failure")
    follower.expect("task_failed")
    cluster.cli("cancel", job_id)
    assert follower.wait() == 0
    followed = [json.loads(line) for line in follower.output().splitlines()]
    assert {entry["worker"] for entry in followed} == {"w1"}
    assert next(e for e in followed if e["kind"] == "task_failed")["round"] >= 2
    for process in (coordinator, workers[1]):
        lines = [json.loads(line) for line in process.output().splitlines()]
        failure = next(line for line in lines if "signal 9" in line["message"])
        assert (failure["level"], failure["job"], failure["worker"]) == ("warning", job_id, "w1")
        assert failure["round"] >= 2 and re.fullmatch(r"[\d-]+T[\d:.]+Z", failure["time"])
    assert "nothing of a worker" in cluster.cli("logs", job_id, "--worker=w9").stderr


def test_tensorboard_reads_the_results(cluster):
    out = cluster.folder / "out"
    job = small_job(strategy={"personalized": {"rounds": 3, "trust": {"uniform": {}}}})
    cluster.cli("run", cluster.write(job), "--out", out)
    for _ in range(2):
        cluster.cli("tensorboard", out)
    rounds = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    board = EventAccumulator(str(out)).Reload()
    for tag, value_of in {
        "train/loss": lambda line: line["train_loss"],
        "eval/accuracy": lambda line: line["eval"]["accuracy"],
        "client_1/loss": lambda line: line["eval"]["clients"][1]["loss"],
    }.items():
        assert [event.step for event in board.Scalars(tag)] == [1, 2, 3]
        assert [e.value for e in board.Scalars(tag)] == pytest.approx(list(map(value_of, rounds)))
    (out / "metrics.jsonl").write_text('{"round": 1')
    assert "line 1 is not" in cluster.cli("tensorboard", out, code=2).stderr
