"""Milliseconds per training step on one GPU, and peak memory: Regatta beside PyTorch.

`hub` is a worker's own figure for the second round of a `fedavg` job, and `launch` the median step
of `worker launch` on one rank, which gives the memory too. Both read each batch from the host.
PyTorch keeps its batch on the GPU, and has autocast, a fused optimiser, channels last and cuDNN's
benchmark mode. `eager` is its plain loop. `compiled` is torch.compile, with the whole step in a
CUDA graph if that is faster. `script` is the step of `eager` inside the loop of `run.batches`.
Memory is the most that tensors took.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import regatta
from tools.cluster import Cluster, Json
from tools.launch import Launch
from tools.reference import Cnn, Mlp

MIB = 1 << 20
RATE = 1e-4
PATIENCE = 1800


@dataclass(frozen=True)
class Workload:
    kind: str
    settings: Json
    # An image's shape, or a sequence's tokens.
    sample: list[int] | int
    batch: int
    steps: int

    @property
    def classes(self) -> int:
        return 1000 if self.kind == "resnet50" else 10


NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
LLAMA = {
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
WORKLOADS = {
    "mlp": Workload("mlp", {}, [1, 28, 28], 128, 2000),
    "cnn": Workload("cnn", {}, [1, 28, 28], 128, 2000),
    "gpt2-4L": Workload("gpt2", {"n_layer": 4, "n_head": 4, "n_embd": 256}, 128, 32, 200),
    "resnet50": Workload("resnet50", {}, [3, 224, 224], 32, 100),
    "gpt2-124M": Workload("gpt2", NO_DROPOUT, 1024, 16, 30),
    "llama-360M": Workload("llama", LLAMA, 2048, 4, 20),
}


def job_for(work: Workload, strategy: Json) -> Json:
    data: Json
    if isinstance(work.sample, int):
        data = {"synthetic": {"samples": 8 * work.batch}, "sequence_length": work.sample}
    else:
        samples = (4 if work.kind == "resnet50" else 256) * work.batch
        data = {"synthetic": {"samples": samples, "shape": work.sample, "classes": work.classes}}
    return {
        "model": {work.kind: work.settings},
        "data": data,
        "optimizer": {"adamw": {"lr": RATE}},
        "batch_size": work.batch,
        "strategy": strategy,
        "evaluation": {"every_rounds": 0, "holdout": 0},
    }


@contextmanager
def scratch_cluster() -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        yield cluster


def through_hub(work: Workload, flags: list[str]) -> Json:
    with scratch_cluster() as cluster:
        cluster.start_coordinator()
        cluster.start_workers(1, *flags)
        job = cluster.submit(job_for(work, {"fedavg": {"rounds": 2, "local_steps": work.steps}}))
        status = cluster.until(job, lambda status: status["state"] == "succeeded", PATIENCE)
    return {"ms": 1000 * work.batch / status["workers"][0]["samples_per_second"]}


def launched(work: Workload, flags: list[str]) -> Json:
    job = job_for(work, {"ddp": {"steps": work.steps}}) | {"checkpoint": {"interval": "86400s"}}
    with scratch_cluster() as cluster:
        launch = Launch(cluster, job, 1, "--threads=1", *flags)
        launch.end(0, PATIENCE)
        [profile] = launch.profiles()
    milliseconds = 1000 * statistics.median(profile["seconds"][3:])
    return {"ms": milliseconds, "MiB": profile["peak_memory_bytes"] / MIB}


def pytorch_model(work: Workload) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    """A model on the GPU, and the loss of one batch there."""
    with torch.device("cuda"):
        if isinstance(work.sample, int):
            import transformers

            kinds = {"gpt2": transformers.GPT2Config, "llama": transformers.LlamaConfig}
            # GPT-2's own activation is this function, written out as several operators.
            fused = {"activation_function": "gelu_pytorch_tanh"} if work.kind == "gpt2" else {}
            config = kinds[work.kind](**work.settings, **fused, use_cache=False)
            text = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
            ids = torch.randint(config.vocab_size, (work.batch, work.sample))
            following = ids.roll(-1, 1).flatten()
            return text.train(), lambda: cross_entropy(text(ids).logits.flatten(0, 1), following)
        from torchvision.models import resnet50

        model = {"cnn": Cnn, "mlp": Mlp, "resnet50": resnet50}[work.kind]()
        model.to(memory_format=torch.channels_last)
        images = torch.randn(work.batch, *work.sample).contiguous(memory_format=torch.channels_last)
        labels = torch.randint(work.classes, (work.batch,))
        return model, lambda: cross_entropy(model(images), labels)


def milliseconds_of(step: Callable[[], object], steps: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / steps


class Step:
    """One step of a PyTorch user's loop. Calling it gives the loss."""

    def __init__(
        self, model: torch.nn.Module, loss_of: Callable[[], torch.Tensor], capturable: bool = False
    ) -> None:
        self.optimizer = torch.optim.AdamW(
            model.parameters(), RATE, fused=True, capturable=capturable
        )
        self._loss_of, self._capturable, self._bf16 = loss_of, capturable, has_bf16()

    def __call__(self) -> torch.Tensor:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, self._bf16, cache_enabled=not self._capturable):
            loss = self._loss_of()
        loss.backward()
        self.optimizer.step()
        return loss


def in_script(model: torch.nn.Module, loss_of: Callable[[], torch.Tensor], steps: int) -> float:
    """The milliseconds of a step in Regatta's loop, after five steps to warm up."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        run = regatta.init(batch_size=1, epochs=1)
        step = Step(model, loss_of)
        run.attach(model, step.optimizer)
        times = []
        for number, _ in enumerate(run.batches(torch.zeros(steps + 6))):
            if number in (5, 5 + steps):
                torch.cuda.synchronize()
                times.append(time.perf_counter())
            run.log(loss=step())
        run.close()
    return 1000 * (times[1] - times[0]) / steps


def has_bf16() -> bool:
    """As under Regatta's precision "auto"."""
    return torch.cuda.get_device_capability() >= (8, 0)


def pytorch_sides(work: Workload, parent: Connection) -> None:
    """Compiles, says so, and measures its sides when it is told to."""
    torch.backends.cudnn.benchmark = True
    model, loss_of = pytorch_model(work)
    compiled = torch.compile(loss_of)

    def measure(step: Callable[[], object]) -> Json:
        # cuDNN's trials of its algorithms are not the step's memory.
        milliseconds_of(step, 5)
        torch.cuda.reset_peak_memory_stats()
        milliseconds = milliseconds_of(step, work.steps)
        return {"ms": milliseconds, "MiB": torch.cuda.max_memory_allocated() / MIB}

    # The default stream cannot be captured.
    with torch.cuda.stream(torch.cuda.Stream()):
        Step(model, compiled, capturable=True)()
        model.zero_grad()
        torch.cuda.empty_cache()
        parent.send("compiled")
        parent.recv()
        figures = {"eager": measure(Step(model, loss_of))}
        figures["script"] = {"ms": in_script(model, loss_of, work.steps)}
        step = Step(model, compiled, capturable=True)
        figures["compiled"] = measure(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    figures["compiled"]["ms"] = min(
        figures["compiled"]["ms"], milliseconds_of(graph.replay, work.steps)
    )
    parent.send(figures)


class Rival:
    """PyTorch's sides of one workload, in a process of their own."""

    def __init__(self, work: Workload) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=pytorch_sides, args=(work, theirs))
        self.process.start()

    def await_compiled(self) -> None:
        self.pipe.poll(PATIENCE)

    def measure(self) -> Json:
        """Empty if it failed, as it has then said."""
        try:
            self.pipe.recv()
            self.pipe.send("measure")
            return dict(self.pipe.recv())
        except EOFError:
            return {}
        finally:
            self.process.kill()
            self.process.join()


def regatta_sides(work: Workload, flags: list[str]) -> Json:
    figures = {}
    for side, measure in {"hub": through_hub, "launch": launched}.items():
        # A model that does not fit this card should not cost the other figures.
        try:
            figures[side] = measure(work, flags)
        except AssertionError as error:
            print(f"{side} failed: {str(error)[-600:]}")
    return figures


def describe(name: str, row: Json) -> str:
    def cell(side: str, figure: str, digits: int) -> str:
        return f"{row[side][figure]:9.{digits}f}" if side in row else f"{'-':>9}"

    def ratio(side: str) -> str:
        known = side in row and "hub" in row
        return f"{row[side]['ms'] / row['hub']['ms']:9.2f}" if known else f"{'-':>9}"

    times = "".join(
        cell(side, "ms", 3) for side in ("hub", "launch", "script", "eager", "compiled")
    )
    memory = "".join(cell(side, "MiB", 0) for side in ("launch", "eager", "compiled"))
    return f"{name:11}{times}  {ratio('eager')}{ratio('compiled')}  {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--plain", action="store_true", help="measure Regatta's plain path")
    parser.add_argument(
        "--compile-together",
        action="store_true",
        help="compile all of PyTorch's models at once, which takes about 50 GB of the GPU",
    )
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this PyTorch sees no GPU. Use ./dev gpu.")
    rivals = {name: Rival(WORKLOADS[name]) for name in options.workload if options.compile_together}
    for rival in rivals.values():
        rival.await_compiled()
    rows = {name: rival.measure() for name, rival in rivals.items()}

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"{'':11}{'ms per step':^45}  {'times as fast as':^18}  {'peak MiB':^27}")
    sides = "{:>9}{:>9}{:>9}{:>9}{:>9}  {:>9}{:>9}  {:>9}{:>9}{:>9}"
    rival_sides = ("eager", "compiled")
    print(
        " " * 11 + sides.format("hub", "launch", "script", *rival_sides * 2, "launch", *rival_sides)
    )
    flags = ["--device=cuda", *["--plain"] * options.plain]
    for name in options.workload:
        theirs = rows[name] if name in rows else Rival(WORKLOADS[name]).measure()
        rows[name] = theirs | regatta_sides(WORKLOADS[name], flags)
        print(describe(name, rows[name]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
