"""Scripts under a daemon: who may run them, what leaves a site, and how they end."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tools.cluster import Results
from tools.processes import BIN, children_of, is_running, until

# With no PyTorch to import, it starts in a moment.
SCRIPT = """
import os, pathlib, signal, subprocess, sys, time
import numpy, regatta
{before}
run = regatta.init(); {first}
model = {{"x": numpy.zeros(1)}}
for task in run.rounds(model):
    {body}
    model["x"] += 1
    task.send(samples=20)
{after}
"""
BODY_LINE = "train.py:7"


def write(scripts, before="", first="", body="pass", after=""):
    scripts.script(SCRIPT.format(before=before, first=first, body=body, after=after))


def job_for(count=1, rounds=2, script=None, **fields):
    return {
        "model": {"script": script or {"path": "train.py"}},
        "strategy": {"fedavg": {"rounds": rounds}},
        "workers": {"count": count, "min": count},
    } | fields


def start(scripts, *flags, count=1):
    scripts.start_coordinator()
    return scripts.start_workers(count, *flags)


def log_of(scripts, job_id):
    return scripts.cli("logs", job_id).stdout


def test_a_script_travels_with_its_files_only_to_a_worker_that_allows_it(scripts):
    start(scripts, "--allow-torchscript")
    write(
        scripts,
        before="from helpers.words import WORD",
        after="print('50%\\rsaid', WORD); "
        "(run.out_dir / f'{run.is_main}.txt').write_text(open('notes.txt').read())",
    )
    (scripts.folder / "helpers").mkdir()
    scripts.script("WORD = 'ahoy'", "helpers/words.py")
    scripts.script("a note", "notes.txt")
    job_id = scripts.submit(
        job_for(2, script={"path": "train.py", "files": ["helpers", "notes.txt"]})
    )
    for name in ("train.py", "notes.txt", "helpers/words.py"):
        (scripts.folder / name).unlink()
    scripts.start_worker("a", "--allow-scripts")
    scripts.until(job_id, lambda status: "--allow-scripts" in status["waiting_for"])
    scripts.start_worker("b", "--allow-scripts")
    results = scripts.finish(job_id)
    assert load_file(results.folder / "model.safetensors")["x"] == 2
    assert {f.name: f.read_text() for f in (results.folder / "out").iterdir()} == {
        "True.txt": "a note"
    }
    until(lambda: not list(scripts.folder.glob("xdg/**/True.txt")), "the delivered file to go")
    assert len(list(scripts.folder.glob("xdg/**/False.txt"))) == 1
    assert len(re.findall(r"[ab] \| said ahoy", log_of(scripts, job_id))) == 2
    until(lambda: not list(scripts.folder.glob("xdg/**/words.py")), "the files to go")


def test_what_a_script_writes_after_its_files_were_sent_stays(scripts):
    write(
        scripts,
        first="(run.out_dir / f'start-{os.getpid()}').touch()",
        after="(run.out_dir / str(run.is_main)).touch()\n"
        "while not pathlib.Path(os.environ['GATES'], str(run.is_main)).exists(): time.sleep(0.05)",
    )
    scripts.env["GATES"] = str(scripts.folder)
    start(scripts, "--allow-scripts", count=2)
    job_id = scripts.submit(job_for(2))
    [sent] = until(lambda: list(scripts.folder.glob("xdg/**/True")), "the main script's end")
    out, name = sent.parent, sent.parents[1].stem
    until(lambda: scripts.workers()[name]["phase"] == "evaluating", "a heartbeat from this task")
    (scripts.folder / "True").touch()
    until(lambda: scripts.workers()[name]["phase"] == "idle", "its files to be accepted")

    # The other script holds the job open, while the main worker is lost and comes back.
    scripts.processes[name].freeze()
    until(lambda: name not in scripts.workers(), "the worker to be lost")
    scripts.processes[name].thaw()
    until(lambda: len(list(out.glob("start-*"))) == 2, "its script to start again")
    (scripts.folder / "False").touch()
    assert len(list((scripts.finish(job_id).folder / "out").glob("start-*"))) == 1
    until(lambda: not list(scripts.folder.glob("xdg/**/files/train.py")), "the job's release")
    assert len(list(out.glob("start-*"))) == 2


@pytest.mark.parametrize(
    ("flag", "script", "partition"),
    [
        ("--allow-scripts", {"path": "train.py"}, "local"),
        ("--script=clinic={}/train.py", {"name": "clinic"}, "local"),
        ("--script=clinic={}/train.py", {"name": "clinic"}, "strided"),
    ],
)
def test_a_sites_output_files_and_exceptions_stay_there(scripts, flag, script, partition):
    write(
        scripts,
        before="SECRET = 'Ada' + ' Lovelace'",
        body="print(SECRET); run.config and float(SECRET)",
        after="(run.out_dir / 'rows.txt').write_text(SECRET)",
    )
    [worker] = start(scripts, flag.format(scripts.folder))
    data = {"partition": {partition: {}}}
    job_id = scripts.submit(job_for(script=script, data=data))
    assert not (scripts.finish(job_id).folder / "out").exists()
    failed, reason = scripts.failure(job_for(script=script | {"config": {"fail": True}}, data=data))
    assert f"{BODY_LINE}: ValueError: [withheld by the site]" in reason
    assert "Lovelace" not in reason + log_of(scripts, job_id) + log_of(scripts, failed)
    assert "could not convert string to float: 'Ada Lovelace'" in worker.output()
    [kept] = scripts.folder.glob(f"xdg/**/w0.outputs/{job_id}/rows.txt")
    assert kept.read_text() == "Ada Lovelace"


LEAVES_CHILDREN = (
    "kids = [subprocess.Popen(['sleep', '300'], start_new_session=s).pid for s in (False, True)]; "
    "open(os.environ['PIDS'], 'a').write(' '.join(map(str, [os.getpid(), *kids, ''])))"
)
ENDS = {
    "raises": ({"body": "{}['age']"}, f"{BODY_LINE}: KeyError: 'age'"),
    "crashes": ({"body": "os.kill(os.getpid(), signal.SIGSEGV)"}, "killed by signal 11"),
    "is killed": ({"body": "os.kill(os.getpid(), signal.SIGKILL)"}, "ran out of memory"),
    "runs out": ({"body": "bytearray(1 << 50)"}, "MemoryError"),
    "hangs": (
        {"body": "time.sleep(300)"},
        rf"no progress for 2s \(timeouts.stall\), in <module> at {BODY_LINE}",
    ),
    "lacks a package": ({"body": "import absent_package"}, "No module named 'absent_package'"),
    "exits": ({"body": "sys.exit(3)"}, "exited with code 3 before its loop had ended"),
    "fails late": ({"after": "1 / 0"}, "train.py:10: ZeroDivisionError"),
}


def started_by(scripts):
    scripts.env["PIDS"] = str(scripts.folder / "pids")
    return lambda: [int(pid) for pid in (scripts.folder / "pids").read_text().split()]


@pytest.mark.parametrize("end", ENDS)
def test_a_script_is_tried_three_times_and_leaves_no_process(scripts, end):
    lines, cause = ENDS[end]
    pids = started_by(scripts)
    write(scripts, before=LEAVES_CHILDREN, **lines)
    start(scripts, "--allow-scripts")
    job_id, reason = scripts.failure(job_for(timeouts={"stall": "2s"}))
    assert "three tries" in reason and re.search(cause, reason), reason
    assert len(pids()) == 9
    until(lambda: not any(map(is_running, pids())), "its processes to end", 15)
    if end == "hangs":
        assert 'train.py", line 7 in <module>' in log_of(scripts, job_id)
    write(scripts)
    assert scripts.train(job_for()).summary["round"] == 2


def test_a_break_fails_the_job_at_once_and_names_stop(scripts):
    write(scripts, body="break")
    start(scripts, "--allow-scripts")
    job_id, reason = scripts.failure(job_for())
    assert "run.stop()" in reason and len(scripts.events(job_id, "task_failed")) == 1


@pytest.mark.parametrize("how", ["cancel", "drain", "kill the daemon"])
def test_a_script_that_is_no_longer_wanted_gets_system_exit(scripts, how):
    pids = started_by(scripts)
    scripts.script(f"""
        import os, subprocess, time, numpy, regatta
        {LEAVES_CHILDREN}
        run = regatta.init()
        try:
            for task in run.rounds({{"x": numpy.zeros(1)}}):
                time.sleep(0.02)
                task.send(samples=20)
        except SystemExit:
            open(os.environ["PIDS"] + ".ended", "w").close()
            raise
    """)
    [worker] = start(scripts, "--allow-scripts")
    job_id = scripts.submit(job_for(rounds=10**6))
    scripts.reach(job_id, 2)
    host = worker.trainer()
    if how == "kill the daemon":
        worker.kill()
    else:
        scripts.cli(how, job_id if how == "cancel" else "w0")
    until(lambda: not any(map(is_running, [host, *pids()])), "its processes to end", 15)
    assert (scripts.folder / "pids.ended").exists()


@pytest.mark.parametrize("victim", ["host", "frozen script"])
def test_the_job_outlives_a_killed_host_and_a_frozen_script(scripts, victim):
    write(scripts, body="time.sleep(0.05)")
    [worker] = start(scripts, "--allow-scripts")
    job_id = scripts.submit(job_for(rounds=30))
    scripts.reach(job_id, 2)
    host = worker.trainer()
    [script] = children_of(host)
    os.kill(*((host, signal.SIGKILL) if victim == "host" else (script, signal.SIGSTOP)))
    assert load_file(scripts.finish(job_id).folder / "model.safetensors")["x"] == 30
    assert not is_running(script)


def test_without_its_pytorch_a_worker_takes_scripts_and_says_why_no_builtin_job(scripts):
    scripts.env["REGATTA_NO_BUILTIN"] = "it lacks the extra [builtin]"
    write(scripts)
    start(scripts, "--allow-scripts")
    assert scripts.train(job_for()).summary["round"] == 2
    builtin = {"model": {"mlp": {}}, "data": {"synthetic": {}}, "strategy": {"single": {}}}
    scripts.until(scripts.submit(builtin), lambda status: "[builtin]" in status["waiting_for"])
    assert "[builtin]" in scripts.run(builtin, code=1)


def test_the_scripts_own_pytorch_decides_which_gpu_is_offered(scripts):
    scripts.script(
        """
        from types import SimpleNamespace as Some
        version = Some(cuda="11.8")
        gpu = Some(name="Old Card", total_memory=1, major=6, minor=0, uuid="1")
        cuda = Some(init=lambda: None, device_count=lambda: 2, get_device_properties=lambda _: gpu)
        class device:
            def __init__(self, type, index=None):
                self.type, self.index = type, index
        """,
        "torch.py",
    )
    scripts.env["PYTHONPATH"] += f":{scripts.folder}"
    write(scripts)
    start(scripts, "--allow-scripts", "--device=cuda")
    offered = scripts.workers()["w0"]["script_device"]
    assert (offered["name"], offered["index"]) == ("Old Card", 1)
    assert scripts.train(job_for(workers={"devices": ["Old Card"]})).summary["round"] == 2


def test_under_python_an_exception_keeps_the_latest_round_and_the_next_run_has_a_new_folder(
    scripts,
):
    write(scripts, body="1 / (3 - task.round)")
    (scripts.folder / "job.json").write_text(json.dumps(job_for(rounds=5)))
    done = scripts.python("train.py", REGATTA_JOB="job.json")
    assert done.returncode == 1 and done.stderr.count("ZeroDivisionError") == 1
    results = Results(scripts.folder / "runs/job")
    assert load_file(results.folder / "model.safetensors")["x"] == 2
    assert not [path for path in results.folder.iterdir() if path.is_dir()]
    write(scripts)
    assert scripts.python("train.py", REGATTA_JOB="job.json").returncode == 0
    assert [line["round"] for line in Results(scripts.folder / "runs/job-2").rounds] == [
        1,
        2,
        3,
        4,
        5,
    ]
    assert load_file(results.folder / "model.safetensors")["x"] == 2
    write(scripts, body="break")
    done = scripts.python("train.py")
    assert done.returncode == 1 and "run.stop()" in done.stderr


def test_under_python_a_script_may_be_stopped_for_long_after_its_loop(scripts):
    write(scripts, after="os.kill(os.getpid(), signal.SIGSTOP); (run.out_dir / 'end').touch()")
    script = scripts.start("script", "env", "-C", scripts.folder, sys.executable, "train.py")
    until(lambda: "(stopped)" in Path(f"/proc/{script.pid}/status").read_text(), "it to stop")
    # Longer than a worker's heartbeats may fail.
    time.sleep(8)
    script.signal(signal.SIGCONT)
    assert script.wait() == 0
    assert (scripts.folder / "runs/train/out/end").exists()


def test_run_goes_on_after_ctrl_c_with_other_processes(scripts):
    note = "(run.out_dir / f'{task.round}-{task.shard}').touch()"
    write(scripts, body=f"time.sleep(0.02); model['x'] += task.shard; {note}")
    job = scripts.write(job_for(rounds=12) | {"workers": {"count": 5}})
    out = scripts.folder / "out"
    first = scripts.start("run", BIN / "coordinator", "run", job, "--out", out, "--processes=2")
    first.expect("round 2 of 12")
    first.signal(signal.SIGINT)
    assert first.wait() == 130
    assert "Going on from round" in scripts.cli("run", job, "--out", out, "--processes=1").stderr
    assert load_file(out / "model.safetensors")["x"] == pytest.approx(12 * 3)
    assert len(list((out / "out").iterdir())) == 12 * 5


def test_run_keeps_the_model_of_a_script_that_fails_after_its_loop(scripts):
    write(scripts, after="(run.out_dir / 'saved').touch(); 1 / 0")
    out = scripts.folder / "out"
    assert (
        "ZeroDivisionError"
        in scripts.cli("run", scripts.write(job_for()), "--out", out, code=1).stderr
    )
    assert load_file(out / "model.safetensors")["x"] == 2
    assert (out / "out/saved").exists()


def test_a_job_without_results_keeps_what_its_script_wrote(scripts):
    write(scripts, body="(run.out_dir / 'saved').touch(); 1 / 0")
    for folder in ("unfinished", "unfinished-2"):
        assert folder in scripts.python("train.py").stderr
        assert (scripts.folder / "runs/train" / folder / "out/saved").exists()


def test_a_dangling_link_among_a_scripts_files_costs_no_result(scripts):
    write(scripts, after="(run.out_dir / 'latest').symlink_to('gone')")
    done = scripts.python("train.py")
    assert done.returncode == 0 and '"latest", which is no file' in done.stderr
    assert (scripts.folder / "runs/train/model.safetensors").exists()
    assert (scripts.folder / "runs/train/unfinished/out/latest").is_symlink()


def test_run_keeps_each_sites_files_apart(scripts):
    write(scripts, after="(run.out_dir / 'site.txt').write_text(str(run.shard))")
    folder = scripts.run(job_for(2, data={"partition": {"local": {}}})).folder
    assert [path.read_text() for path in sorted(folder.glob("private/*/site.txt"))] == ["0", "1"]
    assert not (folder / "out").exists()


def test_a_launch_refuses_a_script(scripts):
    write(scripts)
    job = scripts.write(job_for(strategy={"single": {}}))
    launch = scripts.start("launch", BIN / "worker", "launch", job, "--out", scripts.folder / "out")
    assert launch.wait() == 2 and "give the script itself to the launcher" in launch.output()
