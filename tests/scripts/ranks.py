"""The ranks of a launch, forked from a process that has imported PyTorch once."""

import json
import multiprocessing
import os
import pickle
import time
from contextlib import suppress

import pytest
import torch

import regatta
from regatta._loop import alone
from tests.clients.oracle import draws, shuffle
from tests.cluster.gpus import DEVICE
from tests.scripts import joint
from tools.cluster import Results
from tools.processes import free_port

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.fsdp"])


def _rank(folder, variables, loop, options, answer):
    os.chdir(folder)
    os.environ.update(variables)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    # It would count as a notebook, having no file.
    alone.script_name = lambda: "train.py"
    with open(answer.with_suffix(".log"), "w") as log:
        os.dup2(log.fileno(), 2)
    try:
        run = regatta.init()
        try:
            given = loop(run, **options)
        except BaseException:
            with suppress(BaseException):
                run.close()
            raise
        run.close()
    except BaseException as error:
        given = error
    answer.write_bytes(pickle.dumps(given))


class Ranks:
    def __init__(self, folder, collectives):
        self.folder, self.out, self.collectives = folder, folder / "out", collectives

    def launch(self, count, strategy, loop=joint.train, options=None, **fields):
        """What each rank's `loop(run, **options)` gives or raises."""
        job = {"seed": joint.SEED, "model": {"script": {"path": "train.py"}}, "batch_size": 8}
        job |= {"strategy": strategy, "timeouts": {"stall": "30s"}} | fields
        (self.folder / "job.json").write_text(json.dumps(job))
        shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        shared |= {"REGATTA_JOB": "job.json", "REGATTA_OUT": self.out, "REGATTA_DEVICE": DEVICE}
        shared["REGATTA_BACKEND"] = self.collectives
        answers, processes = [self.folder / f"rank{rank}.pickle" for rank in range(count)], []
        for rank, answer in enumerate(answers):
            answer.unlink(missing_ok=True)
            place = {"RANK": rank, "LOCAL_RANK": rank, "NCCL_HOSTID": rank}
            own = {name: str(value) for name, value in (shared | place).items()}
            arguments = (self.folder, own, loop, options or {}, answer)
            processes.append(_FORKS.Process(target=_rank, args=arguments))
            processes[-1].start()
        end = time.monotonic() + 100
        for process in processes:
            process.join(max(end - time.monotonic(), 0))
            process.kill()
        self.logs = "".join(answer.with_suffix(".log").read_text() for answer in answers)
        assert all(answer.exists() for answer in answers), self.logs
        return [pickle.loads(answer.read_bytes()) for answer in answers]

    def train(self, *arguments, **fields):
        self.given = self.launch(*arguments, **fields)
        assert not any(isinstance(one, BaseException) for one in self.given), (
            self.given,
            self.logs,
        )
        return Results(self.out)


def check_joint(results, epochs, ranks, size=8, count=48, calm=True, **options):
    """Compares the results of `joint.train` with plain PyTorch, and gives that one's tensors."""
    orders = [shuffle(range(count), draws(joint.SEED, 1, 0, epoch)) for epoch in range(epochs)]
    expected, losses = joint.plain(orders, ranks, size, **options)
    stored = dict(torch.load(results.folder / "model.pt"))
    torch.testing.assert_close(stored, expected, rtol=0, atol=1e-6)
    if options.get("stop_at") is None:
        evaluated = [line["eval"]["loss"] for line in results.rounds if line["eval"]]
        assert evaluated == pytest.approx([loss for _, loss in losses], abs=1e-6)
        assert results.check_stream() == epochs * count
    if calm and options.get("stop_at") is None:
        trained = [line["train_loss"] for line in results.rounds]
        assert trained == pytest.approx([loss for loss, _ in losses], abs=1e-6)
    return expected
