"""A site's policy and its log, and the coordinator's audit."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.cluster.jobs import small_job
from tests.cluster.keys import Keys
from tests.cluster.tables import as_csv, boats, failure_of, table_job
from tools.processes import ROOT, until


def policy_flag(cluster, rules):
    path = cluster.fresh_path("policy.json")
    # As an editor on Windows saves it.
    path.write_bytes(f"// Ours.\r\n{json.dumps(rules)}\r\n".encode("utf-16"))
    return f"--policy={path}"


def rule_against(cluster, job, *flags):
    job_id = cluster.cli("submit", cluster.write(job), *flags).stdout.strip()
    status = cluster.until(
        job_id, lambda status: status["state"] == "queued" and "policy" in status["waiting_for"]
    )
    return status["waiting_for"]


def site_log(cluster, worker="w0"):
    lines = (cluster.folder / f"xdg/regatta/worker/{worker}.log.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_a_job_that_a_rule_keeps_out_waits_and_reads_nothing(cluster):
    keys = Keys(cluster, "--user=bob")
    cluster.start_coordinator(keys.server)
    rules = {"users": ["ada"], "models": ["mlp"], "paths": ["study"], "min_rows": 50}
    rules["columns"] = ["length", "weight", "kind"]
    cluster.start_workers(1, keys.pool, policy_flag(cluster, rules))
    # There is no such file yet, so a job that got as far as reading would fail.
    job = table_job("study/boats.csv", features=["length"])
    for other, flags, rule in (
        (job, [keys.flag("users/bob")], 'users: "bob" is not listed'),
        (job | {"model": {"resnet50": {}}, "data": {"synthetic": {}}}, [], 'models: "resnet50"'),
        (table_job("wards.csv", features=["length"]), [], 'paths: "wards.csv"'),
        (table_job("study/boats.csv", features=["name"]), [], 'columns: "name"'),
    ):
        assert f"w0 refuses it by its policy ({rule}" in rule_against(cluster, other, *flags)
    assert [line["event"] for line in site_log(cluster)] == ["refused"] * 4

    (cluster.folder / "study").mkdir()
    (cluster.folder / "study/boats.csv").write_text(as_csv(boats(45)))
    assert "50" in failure_of(cluster, job)
    (cluster.folder / "study/boats.csv").write_text(as_csv(boats(400)))
    summary = cluster.train(job).summary
    accepted, *sent = (line for line in site_log(cluster) if line["job"] == summary["id"])
    assert accepted["owner"] == "ada" and accepted["settings"]["batch_size"] == 16
    assert [line["task"] for line in sent] == ["describe", "initialize", *["train", "evaluate"] * 2]
    assert sum(line["tensor_bytes"] for line in sent[2:]) == summary["bytes_sent"]
    assert sent[-1]["in_the_clear"]["samples"] == summary["eval"]["samples"]


def test_a_policy_may_give_a_path_in_full(cluster):
    cluster.start_coordinator()
    outside = cluster.start_worker("w1", policy_flag(cluster, {"paths": ["/elsewhere/study"]}))
    assert outside.wait() == 2 and "is not in --data-dir" in outside.output()
    (cluster.folder / "study").mkdir()
    (cluster.folder / "study/boats.csv").write_text(as_csv(boats(400)))
    rules = {"paths": [f"{cluster.folder}/study/", "stduy"]}
    [worker] = cluster.start_workers(1, policy_flag(cluster, rules))
    cluster.train(table_job("study/boats.csv"))
    assert "stduy does not exist" in worker.output()
    assert "paths" in rule_against(cluster, table_job("boats.csv"))


@pytest.mark.parametrize("text", [None, "", '{"users": "ada",}', '{"user": ["ada"]}'])
def test_a_policy_that_cannot_be_read_stops_the_worker(cluster, text):
    path = cluster.folder / "policy.json"
    if text is not None:
        path.write_text(text)
    worker = cluster.start_worker("w0", f"--policy={path}")
    assert worker.wait() == 2 and "--policy" in worker.output()
    assert cluster.start_worker("w1", "--policy", "").wait() == 2


def test_a_site_demands_privacy_and_caps_its_budget_over_jobs_and_restarts(cluster):
    cluster.start_coordinator()
    # Five rounds at a multiplier of 5 cost 1.76, and six cost 1.95.
    wanted = {"secure_aggregation": {}, "differential": {"max_epsilon": 1.85}}
    workers = cluster.start_workers(3, policy_flag(cluster, {"privacy": wanted}))
    job = small_job(3, 3, partition="local")
    assert rule_against(cluster, job).count("must have privacy.secure_aggregation") == 3
    for rewriting in ({"replace": {"length": {"97": "x"}}}, {"label_map": {"Sloop": ""}}):
        assert "must not have replace" in rule_against(cluster, table_job("boats.csv", **rewriting))
    job["privacy"] = {"secure_aggregation": {}}
    assert "must have privacy.differential" in rule_against(cluster, job)
    job["privacy"]["differential"] = {"clip_norm": 1, "noise_multiplier": 5}
    cluster.cli("delete", cluster.train(job).summary["id"])
    for worker in workers:
        worker.restart()
    job_id = cluster.submit(job)
    status = cluster.until(job_id, lambda status: "over all jobs" in status["waiting_for"])
    assert status["round"] == 2
    spent = [line["epsilon_of_all_jobs"] for line in site_log(cluster) if line["event"] == "spends"]
    assert spent[-1] == pytest.approx(1.76, abs=0.01)
    for line in site_log(cluster):
        assert (
            line.get("task") == "initialize" or line.get("masked") or not line.get("tensor_bytes")
        )
        assert "loss_sum" not in line.get("in_the_clear", {})


def test_a_ledger_of_format_1_keeps_what_its_site_has_spent(cluster):
    # It has five rounds at a multiplier of 5, so the cap leaves room for one more.
    shutil.copytree(ROOT / "tests/fixtures/site-v1", cluster.folder / "xdg/regatta/worker")
    cluster.start_coordinator()
    cluster.start_workers(
        1, policy_flag(cluster, {"privacy": {"differential": {"max_epsilon": 2}}})
    )
    noise = {"differential": {"clip_norm": 1, "noise_multiplier": 5}}
    job_id = cluster.submit(small_job(3, 1, partition="local", privacy=noise))
    status = cluster.until(job_id, lambda status: "over all jobs" in status["waiting_for"])
    assert status["round"] == 1


def audit_of(cluster, *flags):
    return [json.loads(line) for line in cluster.cli("audit", "--json", *flags).stdout.splitlines()]


def test_the_audit_says_who_did_what_and_outlives_the_job_and_the_coordinator(cluster):
    keys = Keys(cluster, "--user=bob")
    coordinator = cluster.start_coordinator(keys.server)
    cluster.start_workers(2, keys.pool)
    job_id = cluster.train(small_job()).summary["id"]
    cluster.cli("resume", job_id, "--set=name==cmd()\x1b[2J", code=None)
    cluster.cli("priority", job_id, "3")
    later = cluster.submit(small_job(model={"mlp": {"hidden": [32]}, "init_from": f"job:{job_id}"}))
    cluster.cli("delete", job_id, keys.flag("users/bob"), code=1)
    assert "needs an admin" in cluster.cli("audit", code=1).stderr
    until(lambda: sum(entry["refused"] for entry in audit_of(cluster, keys.admin)) == 2, "refusals")
    cluster.cli("delete", job_id, keys.admin)
    coordinator.restart()
    coordinator.addresses()
    entries = [e for e in audit_of(cluster, keys.admin) if "name from" not in e["detail"]]
    assert [(e["actor"], e["action"], e["subject"], e["refused"]) for e in entries] == [
        ("ada", "submitted", job_id, False),
        ("ada", "downloaded", job_id, False),
        ("ada", "changed", job_id, False),
        ("ada", "downloaded", job_id, False),
        ("ada", "submitted", later, False),
        ("bob", "DeleteJob", job_id, True),
        ("ada", "ReadAudit", "", True),
        ("root", "deleted", job_id, False),
    ]
    assert "\x1b" not in cluster.cli("audit", keys.admin).stdout
    text = cluster.cli("audit", keys.admin, "--user=bob", f"--job={job_id}").stdout
    assert text.count("\n") == 1 and f"bob was refused DeleteJob {job_id}" in text


def test_the_audit_is_bounded_and_refusals_push_out_only_refusals(cluster):
    keys = Keys(cluster)
    coordinator = cluster.start_coordinator(keys.server)
    cluster.submit(small_job())
    cluster.cli("audit", code=1)
    until(lambda: len(audit_of(cluster, keys.admin)) == 2, "the refusal")
    coordinator.kill()
    with closing(sqlite3.connect(cluster.state / "regatta.db")) as database, database:
        [[entry]] = database.execute("SELECT entry FROM audit WHERE refused")
        rows = [(position, entry) for position in range(2, 100_001)]
        database.executemany("INSERT INTO audit VALUES (NULL, 1, ?, ?)", rows)
    coordinator.start()
    coordinator.addresses()
    cluster.cli("drain", "w0", code=1)
    until(lambda: "DrainWorker" in cluster.cli("audit", keys.admin).stdout, "the last refusal")
    lines = cluster.cli("audit", keys.admin).stdout.splitlines()
    assert len(lines) == 100_001 and "ada submitted" in lines[0]
