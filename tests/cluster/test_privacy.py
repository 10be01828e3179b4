"""Secure aggregation and differential privacy, on real processes."""

import json
import os
import shutil
import signal
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from safetensors.numpy import load_file

from tests.cluster.jobs import small_job
from tests.cluster.tables import KINDS, as_csv, boats, failure_of, table_job

MASKS = {"secure_aggregation": {}}
CLIP, MULTIPLIER = 0.5, 2
NOISE = {"differential": {"clip_norm": CLIP, "noise_multiplier": MULTIPLIER}}
WIDE = {"mlp": {"hidden": [400, 400], "dropout": 0}}


def sites_job(rounds, privacy, count=3, lr=0.05, **fields):
    job = small_job(rounds, count, partition="local", optimizer={"sgd": {"lr": lr}})
    job |= {"timeouts": {"join": "0s"}, "workers": {"count": count, "min": count}}
    return job | fields | ({"privacy": privacy} if privacy else {})


def values_of(path):
    tensors = load_file(path)
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)]).astype(np.float64)


def weights_of(results):
    return values_of(results.folder / "model.safetensors")


def change_of(cluster, job):
    results = cluster.train(job)
    return weights_of(results) - weights_of(cluster.download(results.summary["id"], "--round=0"))


def tables_job(cluster, rounds):
    for shard, rows in enumerate((90, 400, 150)):
        (cluster.folder / f"boats{shard}.csv").write_text(as_csv(boats(rows, shard)))
    hulls = [hull for _, hull in KINDS.values()]
    job = table_job("boats{shard}.csv", rounds, 3, classes=list(KINDS), categories={"hull": hulls})
    job["data"]["partition"] = {"local": {}}
    return job | {"optimizer": {"sgd": {"lr": 0.02}}}


def test_a_masked_job_with_kills_gives_the_model_and_figures_of_a_plain_one(cluster):
    coordinator = cluster.start_coordinator()
    workers = cluster.start_workers(3)
    job = tables_job(cluster, 60) | {"class_weights": "balanced", "evaluation": {"metrics": ["f1"]}}
    plain = cluster.train(job)
    job_id = cluster.submit(job | {"privacy": MASKS})
    for at, victim in ((3, workers[1]), (15, coordinator), (25, workers[0])):
        cluster.reach(job_id, at)
        victim.restart()
    masked = cluster.finish(job_id)
    assert masked.summary["failures"] >= 2
    assert abs(weights_of(masked) - weights_of(plain)).max() < 1e-4
    for ours, theirs in zip(masked.rounds, plain.rounds, strict=True):
        assert ours["samples"] == theirs["samples"]
        assert ours["train_loss"] == pytest.approx(theirs["train_loss"], abs=1e-4)
        assert ours["eval"]["metrics"] == pytest.approx(theirs["eval"]["metrics"], abs=1e-4)
        assert not ours["eval"]["clients"]
        assert [(u["samples"], u["train_loss"]) for u in ours["updates"]] == [(0, None)] * 3
    ours, theirs = (json.loads((r.folder / "preprocess.json").read_text()) for r in (masked, plain))
    assert ours["train_samples"] == theirs["train_samples"]
    for column, wanted in zip(ours["table"]["columns"], theirs["table"]["columns"], strict=True):
        assert column == pytest.approx(wanted, rel=1e-9)


def test_a_site_names_no_category_or_class_and_sends_no_value_beyond_the_range(cluster):
    cluster.start_coordinator()
    cluster.start_workers(3)
    for field in ("categories", "classes"):
        job = tables_job(cluster, 2) | {"privacy": MASKS}
        del job["data"]["csv"][field]
        reason = failure_of(cluster, job)
        assert f"data.csv.{field}" in reason and "wood" not in reason and "Sloop" not in reason
    job_id = cluster.submit(sites_job(2, {"secure_aggregation": {"range": 1e-4}}))
    reason = cluster.until(job_id, lambda status: status["state"] == "failed")["reason"]
    assert "Raise privacy.secure_aggregation.range" in reason
    cluster.cli("resume", job_id, "--set=privacy.secure_aggregation.range=8")
    cluster.finish(job_id)
    refusal = cluster.cli("resume", job_id, "--set=privacy=null", code=2).stderr
    assert "privacy" in refusal and "cannot change" in refusal


def test_a_job_cannot_ask_whether_one_row_has_a_value(cluster):
    cluster.start_coordinator()
    cluster.start_workers(3)
    job = tables_job(cluster, 1) | {"privacy": MASKS}
    whole = cluster.train(job).rounds[0]["samples"]
    table = cluster.folder / "boats1.csv"
    clean = table.read_text()
    stray = next(line for line in clean.splitlines() if "wood" in line).replace("wood", "reed")
    table.write_text(clean + f"{stray}\n" * 9)
    assert cluster.train(job).rounds[0]["samples"] == whole
    table.write_text(clean + f"{stray}\n" * 10)
    reason = failure_of(cluster, job)
    assert "worker describe" in reason
    assert not any(word in reason for word in ("line", "hull", "reed", "boats1"))


def test_a_short_deadline_closes_no_step_of_a_sum_before_enough_sites_have_answered(cluster):
    cluster.start_coordinator()
    cluster.start_workers(3)
    job = sites_job(3, MASKS | NOISE, model=WIDE, timeouts={"round": "0.001s"})
    summary = cluster.train(job).summary
    assert summary["round"] == 3 and summary["privacy"]["rounds"] == 3


def test_counts_of_labels_are_summed_only_over_all_the_sites(cluster):
    cluster.start_coordinator()
    workers = cluster.start_workers(4)
    job = sites_job(1000000, MASKS, workers={"count": 4}, timeouts={})
    job_id = cluster.submit(job | {"evaluation": {"metrics": ["f1"]}})
    status = cluster.until(job_id, lambda status: status["eval"] and status["round"] > 2)
    assert "f1" in status["eval"]["metrics"]
    workers[3].signal(signal.SIGTERM)
    workers[3].wait()
    cluster.until(job_id, lambda status: "f1" not in status["eval"]["metrics"])
    assert cluster.status(job_id)["eval"]["loss"] > 0
    workers[3].start()
    cluster.until(job_id, lambda status: "f1" in status["eval"]["metrics"])


@contextmanager
def keeping_uploads(cluster):
    """A curious coordinator: it keeps a link to each file that passes through its spool."""
    kept, done = cluster.fresh_path("kept"), threading.Event()
    kept.mkdir()

    def keep():
        while not done.wait(0.0005):
            for path in (cluster.state / "spool").iterdir():
                with suppress(OSError):
                    os.link(path, kept / path.name)

    thread = threading.Thread(target=keep)
    thread.start()
    try:
        yield kept
    finally:
        done.set()
        thread.join()


def test_nothing_in_the_state_folder_correlates_with_one_update_unless_masks_are_off(cluster):
    cluster.start_coordinator()
    cluster.start_workers(3)
    # One tensor has nearly all the values, so it is found however a file orders them.
    size, seen = 1200 * 1200, {}
    job = {"model": {"mlp": {"hidden": [1200, 1200]}}, "batch_size": 400}
    for name, privacy in (("masked", MASKS), ("plain", None)):
        with keeping_uploads(cluster) as kept:
            job_id = cluster.train(sites_job(1, privacy, **job)).summary["id"]
        files = [*kept.iterdir(), *cluster.state.glob(f"jobs/{job_id}/*")]
        seen[name] = [t for f in files for t in load_file(f).values() if t.size >= size]
    start, merged = (
        load_file(cluster.state / f"jobs/{job_id}/round-00000{n}.safetensors")["3.weight"].ravel()
        for n in (0, 1)
    )
    mean = (merged - start).astype(np.float64)
    updates = [t.ravel() - start for t in seen["plain"]]
    updates = [u for u in updates if u.any() and not np.array_equal(u, merged - start)]
    assert len(updates) == 3 and sum(t.dtype == np.int32 for t in seen["masked"]) == 3

    def strongest(tensors, update):
        # What is particular to the site, beside the mean that everyone is meant to get.
        own = update - mean * (update @ mean) / (mean @ mean)
        before = 24 * 1200 + 1200
        found = [
            t[before : before + size] if t.dtype == np.int32 else t.ravel() - start for t in tensors
        ]
        return max(abs(np.corrcoef(own, values)[0, 1]) for values in found if values.any())

    assert min(strongest(seen["plain"], update) for update in updates) > 0.1
    assert max(strongest(seen["masked"], update) for update in updates) < 0.005
    database = sum(path.stat().st_size for path in cluster.state.glob("regatta.db*"))
    assert database < size, "it has no room for an update"


def test_a_round_goes_on_without_a_site_but_is_opened_again_only_with_the_same_ones(cluster):
    coordinator = cluster.start_coordinator()
    workers = cluster.start_workers(4)
    job_id = cluster.submit(sites_job(4, MASKS, workers={"count": 4}, timeouts={}))
    first = cluster.finish(job_id)
    coordinator.kill()
    workers[3].kill()
    (cluster.state / f"jobs/{job_id}/round-000004.safetensors").write_bytes(b"")
    coordinator.start()
    coordinator.addresses()
    cluster.cli("resume", job_id, "--set=strategy.fedavg.rounds=1000000")
    status = cluster.until(job_id, lambda status: "same sites" in status["waiting_for"])
    assert status["waiting_for"].startswith("worker w3") and status["round"] == 3
    workers[3].start()
    cluster.reach(job_id, 6)
    workers[3].kill()
    # It may have gone while a sum was being opened, but three others can finish that.
    cluster.until(job_id, lambda status: status["omitted_shards"] > 3)
    cluster.cli("cancel", job_id)
    again = cluster.download(job_id).rounds[3]
    assert again["eval"]["loss"] == first.rounds[3]["eval"]["loss"] and len(again["updates"]) == 4


@pytest.mark.parametrize(("masks", "present"), [({}, 5), (MASKS, 5), (MASKS, 3)])
def test_the_noise_has_its_stated_size_and_does_not_follow_the_seed(cluster, masks, present):
    cluster.start_coordinator()
    cluster.start_workers(present)
    job = sites_job(1, NOISE | masks, lr=0, model=WIDE, workers={"count": 5, "min": present})
    first, second = (5 * change_of(cluster, job) for _ in range(2))
    wanted = MULTIPLIER * CLIP * ((present / 3) ** 0.5 if masks else 1)
    # With 170,000 values, a deviation is measured to 0.2%.
    assert first.std() == pytest.approx(wanted, rel=0.01) and abs(first.mean()) < 0.02
    assert np.mean((first / first.std()) ** 4) == pytest.approx(3, abs=0.1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


@pytest.mark.parametrize("masks", [{}, {"secure_aggregation": {"range": 0.02}}])
def test_sites_clip_and_weigh_the_same(cluster, masks):
    cluster.start_coordinator()
    cluster.start_workers(3)
    job = tables_job(cluster, 1)
    scales = {"Length": [10, 7], "weight": [2000, 1400]}
    noise = {"clip_norm": 0.01, "noise_multiplier": 1e-5}
    assert '"length"' in failure_of(cluster, job | {"privacy": {"differential": noise} | masks})
    results = cluster.train(job | {"privacy": {"differential": noise | {"scales": scales}} | masks})
    start = cluster.download(results.summary["id"], "--round=0")
    # The three sites pull in much the same direction, each by far more than the bound.
    assert 0.009 < np.linalg.norm(weights_of(results) - weights_of(start)) <= 0.01001
    summary, described = (
        results.summary,
        json.loads((results.folder / "preprocess.json").read_text()),
    )
    assert (summary["samples"], summary["train_loss"], summary["eval"]) == (0, None, None)
    assert described["train_samples"] is None and not summary["train_metrics"]
    assert [c["variance"] for c in described["table"]["columns"] if "mean" in c] == [49, 1400**2]


def epsilon_of(rounds, multiplier, delta):
    return PLDAccountant().compose(GaussianDpEvent(multiplier), rounds).get_epsilon(delta)


@pytest.mark.parametrize("masks", [{}, MASKS])
def test_a_job_ends_at_its_budget_which_no_rollback_or_backup_refunds(cluster, masks):
    coordinator = cluster.start_coordinator()
    cluster.start_workers(3)
    limit = epsilon_of(8, 5, 1e-7) * 1.02
    noise = {"clip_norm": 1, "noise_multiplier": 5, "delta": 1e-7, "max_epsilon": limit}
    job_id = cluster.train(sites_job(3, {"differential": noise} | masks)).summary["id"]

    def go_on(rounds):
        coordinator.start()
        coordinator.addresses()
        cluster.cli("resume", job_id, f"--set=strategy.fedavg.rounds={rounds}")
        summary = cluster.finish(job_id).summary
        coordinator.kill()
        spent = summary["privacy"]
        assert spent["epsilon"] == pytest.approx(epsilon_of(spent["rounds"], 5, 1e-7), rel=0.01)
        return summary["round"], spent["rounds"], spent["exhausted"]

    coordinator.kill()
    backup = shutil.copytree(cluster.state, cluster.folder / "backup")
    (cluster.state / f"jobs/{job_id}/round-000003.safetensors").write_bytes(b"")
    assert go_on(4) == (4, 5, False)
    shutil.rmtree(cluster.state)
    backup.rename(cluster.state)
    assert go_on(100) == (6, 8, True)


def test_pooled_public_data_is_evaluated_in_a_trial_under_run(cluster):
    noise = {"clip_norm": 3, "noise_multiplier": 0.01, "max_epsilon": 12000}
    job = small_job(9, 3, privacy=MASKS | {"differential": noise}, evaluation={"every_rounds": 0})
    out = cluster.folder / "out"
    done = cluster.cli("run", cluster.write(job), "--out", out)
    summary = json.loads((out / "summary.json").read_text())
    assert summary["round"] == summary["eval"]["round"] == 2 and summary["eval"]["accuracy"] > 0.5
    assert "max_epsilon allows no more" in done.stdout
