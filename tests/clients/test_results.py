"""Results folders: Python and the command line keep the same rules, and accept each other's."""

import fcntl
import json
import os
import shutil
import signal
import zlib
from pathlib import Path

import pytest
import torch

import regatta
from regatta._results_folder import replacing_results
from regatta.v1.job_pb2 import JobSpec
from tests.clients.conftest import Site
from tests.clients.test_client import contents
from tests.clients.workload import job_for
from tests.cluster.jobs import small_job
from tools.cluster import Results


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """With jobs that have succeeded. `peaked` had its lowest loss in round 2 of 4."""

    def eval_step(model, _):
        return (model.norm.num_batches_tracked / 13 - 2).abs() + 1

    with Site(tmp_path_factory.mktemp("done")) as site:
        site.start_coordinator()
        site.start_workers(1)
        site.start_thread(eval_step=eval_step)
        site.peaked = site.submit(
            job_for({"fedavg": {"rounds": 4}}, 1, evaluation={"every_rounds": 1})
        )
        site.plain = site.submit(small_job(1, count=1))
        for job_id in (site.peaked, site.plain):
            site.client.wait(job_id, timeout=120)
        yield site


class Downloader:
    def __init__(self, site, kind):
        self.site, self.kind = site, kind

    def __call__(self, job_id, out, overwrite=False):
        """Gives the refusal, or an empty string."""
        if self.kind == "command":
            flags = ["--overwrite"] * overwrite
            ran = self.site.cli("download", job_id, "--out", out, *flags, code=None)
            return ran.stderr if ran.returncode else ""
        try:
            self.site.client.download(job_id, out, overwrite=overwrite)
        except FileExistsError as error:
            return str(error)
        return ""


@pytest.fixture(params=["python", "command"])
def download(request, done):
    return Downloader(done, request.param)


@pytest.fixture
def earlier(done, download, tmp_path):
    """The results of `peaked`, as the other of the two wrote them."""
    other = Downloader(done, "command" if download.kind == "python" else "python")
    assert other(done.peaked, tmp_path / "out") == ""
    return tmp_path / "out"


def everything(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def names(folder):
    return {str(name) for name in everything(folder)}


PLAIN = {"regatta.json", "summary.json", "metrics.jsonl", "job.json", "model.pt"}
PLAIN.add("model.safetensors")
BUILT_IN = PLAIN | {"preprocess.json"}


def test_the_best_round_lies_beside_the_last(done, download, earlier):
    before = contents(earlier)
    assert download(done.peaked, earlier) == ""
    assert contents(earlier) == before
    last, best = Results(earlier), Results(earlier / "best")
    assert (last.summary["round"], best.summary["round"], len(best.rounds)) == (4, 2, 2)
    assert (last.summary["eval"]["loss"], last.summary["best_eval"]["loss"]) == (3, 1)
    assert torch.load(earlier / "best/model.pt")["norm.num_batches_tracked"] == 26

    files = {str(name): data for name, data in everything(earlier).items() if data}
    manifest, key = json.loads(files.pop("regatta.json")), f"job:{done.peaked}"
    signatures = {name: [f"{len(data)}:{zlib.crc32(data):08x}"] for name, data in files.items()}
    expected = {"format": 1, "claimed_by": key, "results_of": key, "data": "", "files": signatures}
    assert manifest == expected


def test_a_round_that_is_named_comes_alone(done, tmp_path):
    done.client.download(done.peaked, tmp_path)
    assert done.client.download(done.peaked, tmp_path, round=4).round == 4
    assert names(tmp_path) == PLAIN
    assert done.client.download(done.peaked, tmp_path, best=True).round == 2
    assert names(tmp_path) == PLAIN


@pytest.mark.parametrize("format_1", [False, True])
def test_only_overwrite_replaces_another_job_and_then_all_of_it(done, download, earlier, format_1):
    if format_1:
        (earlier / "regatta.json").unlink()
        shutil.rmtree(earlier / "best")
    (earlier / "notes.txt").write_text("mine")
    done.cli("tensorboard", earlier)
    before = everything(earlier)
    assert "holds another job's results" in download(done.plain, earlier)
    assert everything(earlier) == before
    assert download(done.plain, earlier, overwrite=True) == ""
    assert names(earlier) == BUILT_IN | {"notes.txt"}
    assert Results(earlier).summary["id"] == done.plain


@pytest.mark.parametrize("name", ["model.pt", "job.json", "best/summary.json"])
def test_a_file_that_has_changed_is_never_replaced(done, download, earlier, name):
    (earlier / name).write_bytes((earlier / name).read_bytes()[::-1])
    before = everything(earlier)
    for job_id in (done.peaked, done.plain):
        assert f"{name}, which Regatta did not write" in download(job_id, earlier, overwrite=True)
    assert everything(earlier) == before


@pytest.mark.parametrize("name", ["summary.json", "job.json", "best", "regatta.json", "link"])
def test_a_users_own_file_is_never_replaced(done, download, tmp_path, name):
    if name == "link":
        (tmp_path / "model.pt").symlink_to("nowhere")
    else:
        (tmp_path / name).write_text('{"id": "mine"}')
    before = everything(tmp_path)
    assert "Choose another folder" in download(done.plain, tmp_path, overwrite=True)
    assert everything(tmp_path) == before


def test_a_manifest_reaches_nothing_outside_its_folder(done, download, earlier):
    outside = earlier.parent / "outside"
    outside.write_bytes(b"x")
    manifest = json.loads((earlier / "regatta.json").read_text())
    for name in ("../outside", str(outside)):
        manifest["files"][name] = [f"1:{zlib.crc32(b'x'):08x}"]
    (earlier / "regatta.json").write_text(json.dumps(manifest))
    assert download(done.plain, earlier, overwrite=True) == ""
    assert outside.exists()
    (earlier / "regatta.json").write_text(json.dumps(manifest | {"format": 2}))
    assert "a newer Regatta" in download(done.plain, earlier, overwrite=True)


def test_the_jobs_own_input_is_never_replaced(done, download, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done.client.download(done.plain, "base")
    job = small_job(1, count=1)
    job["model"]["init_from"] = "base/model.safetensors"
    job_id = done.client.submit(job)
    done.client.wait(job_id, timeout=60)
    before = everything(tmp_path)
    assert "which the job reads" in download(job_id, "base", overwrite=True)
    assert everything(tmp_path) == before


def test_a_folder_serves_one_process_at_a_time(done, download, tmp_path):
    with (tmp_path / ".regatta-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another launch, run or download is using" in download(done.plain, tmp_path)
        assert names(tmp_path) == {".regatta-lock"}
    # As after a kill.
    (tmp_path / ".regatta-staging").mkdir()
    (tmp_path / ".regatta-staging/half").touch()
    assert download(done.plain, tmp_path) == ""
    assert names(tmp_path) == BUILT_IN


def test_only_overwrite_takes_the_folder_of_a_run_or_a_launch(done, download, tmp_path):
    claim = {"format": 1, "claimed_by": "run:ab", "results_of": "", "data": "", "files": {}}
    (tmp_path / "regatta.json").write_text(json.dumps(claim))
    for name in (".state-ab/regatta.db", "checkpoints/lock", "checkpoints/round-1.record"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "checkpoints/mine").touch()
    assert "another job's checkpoints" in download(done.plain, tmp_path)
    assert download(done.plain, tmp_path, overwrite=True) == ""
    assert names(tmp_path) == BUILT_IN | {"checkpoints", "checkpoints/mine"}


def test_a_refused_download_leaves_no_folder(done, tmp_path):
    with pytest.raises(regatta.CallFailed):
        done.client.download(done.plain, tmp_path / "out", round=9)
    assert names(tmp_path) == set()


def publish(folder, job_id):
    with replacing_results(folder, job_id, JobSpec(), overwrite=True) as staging:
        for name in ("summary.json", "model.pt", "model.safetensors"):
            (staging / name).write_text(job_id)


@pytest.mark.parametrize("fatal", ["model.pt", "model.safetensors", "summary.json"])
def test_a_swap_that_is_cut_short_leaves_no_summary_and_can_be_repeated(
    tmp_path, monkeypatch, fatal
):
    publish(tmp_path, "old")
    replace = Path.replace

    def failing(path, target):
        if path.name == fatal:
            raise OSError("the disk is gone")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk is gone"):
        patch.setattr(Path, "replace", failing)
        publish(tmp_path, "new")
    assert "summary.json" not in names(tmp_path)
    assert b"old" not in everything(tmp_path).values()
    publish(tmp_path, "new")
    assert list(everything(tmp_path).values()).count(b"new") == 3


def test_ctrl_c_waits_for_the_swap(tmp_path, monkeypatch):
    publish(tmp_path, "old")
    replace = Path.replace

    def interrupted(path, target):
        os.kill(os.getpid(), signal.SIGINT)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            publish(tmp_path, "new")
    finally:
        signal.signal(signal.SIGINT, before)
    assert list(everything(tmp_path).values()).count(b"new") == 3
    assert len(names(tmp_path)) == 4
