"""What holds for every shipped deployment, and the Slurm script."""

import pytest

from tests.deploy.sandbox import DEPLOY, run


def test_no_shipped_file_admits_everyone():
    files = [path for path in DEPLOY.rglob("*") if path.is_file()]
    assert len(files) > 20
    assert [path for path in files if "insecure" in path.read_text().lower()] == []


@pytest.mark.parametrize(("code", "then"), [(0, []), (75, ["scontrol requeue 7"])])
def test_slurm_opens_only_the_mesh_and_requeues_after_a_checkpoint(tmp_path, code, then):
    for name, status in (("srun", code), ("scontrol", 0)):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >>calls\nexit {status}\n')
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "7"}
    script = DEPLOY / "slurm/train.sbatch"
    run("bash", script, "job.json", "out", "--threads=2", code=code, env=env, cwd=tmp_path)
    launch = "srun --kill-on-bad-exit worker launch job.json --out out --open-mesh --threads=2"
    assert (tmp_path / "calls").read_text().splitlines() == [launch, *then]
