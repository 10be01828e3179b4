"""What a training script sees of its job."""

import atexit
import collections
import gc
import io
import itertools
import math
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from regatta._errors import RegattaError
from regatta._loop.errors import LEFT_THE_LOOP, Ended, Unfit
from regatta._loop.figures import number
from regatta._loop.generators import chosen_seed, seed_generators
from regatta._loop.link import Link
from regatta._loop.loop import Loop
from regatta._loop.micro_batches import take_rows
from regatta._loop.rounds import EvaluateShard, Rounds, RoundTask
from regatta._loop.session import Session
from regatta._loop.settings import as_python
from regatta._loop.signals import outlast_signals, passing_signals
from regatta.internal.host_pb2 import Call, Work
from regatta.v1.status_pb2 import Device

if TYPE_CHECKING:
    import torch

    from regatta._loop.alone import Alone
    from regatta._loop.evaluation import Evaluate
    from regatta._loop.mesh.fsdp import Sharding
    from regatta._loop.mesh.peers import Peers
    from regatta._loop.mesh.steps import MeshSteps
    from regatta._loop.steps import Step, Steps

_Events = Generator[Any, None, None]
_Shape = Callable[[Iterator[Any]], Iterator[Any]]


@dataclass
class Hosted:
    """The state of a process that a host has started. Such a process serves exactly one job."""

    link: Link
    run: "Run | None" = None
    has_shards: bool = False


hosted: Hosted | None = None


def init(
    *,
    batch_size: int | None = None,
    epochs: int | None = None,
    micro_batch_size: int | None = None,
    seed: int | None = None,
) -> "Run":
    """Finds this script's job and its place in it, and seeds the global random generators.

    Under a worker, or with REGATTA_JOB, the job decides and the arguments do not count. Otherwise
    the arguments describe the job, and its results go into runs/. Under a launcher such as
    torchrun, that job's strategy is `ddp`.
    """
    arguments = {"batch_size": batch_size, "epochs": epochs, "micro_batch_size": micro_batch_size}
    arguments["seed"] = chosen_seed() if seed is None else seed
    if hosted is not None:
        if hosted.run is not None:
            raise Unfit("a job's script calls regatta.init once. Pass its `run` on.")
        hosted.run = Run(Session(hosted.link), None, arguments)
        return hosted.run
    from regatta._loop.alone import Alone

    device = Device(kind="cpu")
    if "torch" in sys.modules:
        from regatta._loop.device import describe_device

        device = describe_device(_own_device())
    alone = Alone(arguments, device)
    return Run(Session(alone.link), alone, arguments)


def _own_device(local_rank: int = 0) -> "torch.device":
    from regatta._loop.device import choose_device

    return choose_device(os.environ.get("REGATTA_DEVICE") or "auto", local_rank)


class Run:
    """A script's part in a job. `regatta.init` gives it.

    Attributes:
        config: The job's `model.script.config`.
        data_dir: The worker's data folder, or None if it has none.
        out_dir: What the main process writes there joins the results, unless its data is local.
        shards: The number of the job's shards.
    """

    def __init__(
        self, session: Session, alone: "Alone | None", arguments: Mapping[str, Any]
    ) -> None:
        self._session, self._alone, self._process = session, alone, os.getpid()
        welcome = session.welcome
        script = welcome.job.model.script
        self.config: dict[str, Any] = as_python(script.config, set(script.floats))
        self.data_dir = Path(welcome.data_dir) if welcome.data_dir else None
        self.out_dir = Path(welcome.out_dir)
        self.shards = welcome.job.workers.count
        self._steps: Steps | None = None
        self._rounds: Rounds | None = None
        # These three are for a mesh.
        self._peers: Peers | None = None
        self._sharding: Sharding | None = None
        self._mesh: MeshSteps | None = None
        self._events: _Events | None = None
        self._late_error: BaseException | None = None
        self._looped = self._closed = False
        self._seeded_torch = "torch" in sys.modules
        for name in ("batch_size", "seed"):
            self._note_overruled(name, arguments[name])
        seed_generators(welcome.job.seed, self.device if self._seeded_torch else None)
        if alone is not None:
            atexit.register(self._close_at_exit)
        if welcome.mesh:
            self._meet_peers()

    def _meet_peers(self) -> None:
        import torch

        from regatta._loop.mesh.peers import Peers

        session = self._session
        self._peers = Peers(session, self.device, self._alone.listener if self._alone else None)
        if session.launched:
            if "OMP_NUM_THREADS" not in os.environ:
                torch.set_num_threads(min(torch.get_num_threads(), session.welcome.threads))
            session.call(Call(connect=True))
            self.out_dir.mkdir(parents=True, exist_ok=True)

    def _note_overruled(self, name: str, own: int | None) -> None:
        if self.is_main and own not in (None, used := getattr(self._session.job, name)):
            print(
                f"note: the job's {name} is {used}, and the script's {own} does not count. Set it "
                "in the job file, or without one in regatta.init.",
                file=sys.stderr,
            )

    @cached_property
    def device(self) -> "torch.device":
        """The worker's device."""
        import torch

        given = self._session.welcome.device
        device = torch.device("cuda", given.index) if given.kind == "cuda" else torch.device("cpu")
        if self._alone is not None:
            device = _own_device(self._session.welcome.local_rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not self._seeded_torch:
            torch.manual_seed(self._session.job.seed)
        return device

    @property
    def shard(self) -> int:
        """This worker's slot. Only a process that is bound to one shard has it."""
        if self.shards > 1 and not self._session.job.data.partition.HasField("local"):
            raise Unfit(
                "run.shard needs local data, as any process may otherwise train any shard. Give "
                "run.batches a function from shard to dataset, or use task.shard under run.rounds."
            )
        return self._session.welcome.slot

    @property
    def step(self) -> int:
        """The number of steps before the current batch in the whole job, as counted by a worker
        with an equal share of the data."""
        planned = self._steps and self._steps.planned
        return planned.step if planned else self._session.duty.step

    @property
    def _rate(self) -> float:
        """For a recipe: the learning rate of the job's `optimizer` at the batch in hand."""
        assert self._steps is not None and self._steps.planned is not None
        return self._steps.planned.rate

    @property
    def epoch(self) -> int:
        """The epoch of the batch in hand, from 0. A process that joins late inherits it."""
        return self._steps.epoch if self._steps else 0

    @property
    def metrics(self) -> dict[str, float]:
        """The figures of the last pooled evaluation. Empty before the first."""
        return dict(sorted(self._session.duty.task.eval_metrics.items()))

    @property
    def is_main(self) -> bool:
        """True in one live process."""
        return self._session.duty.main

    def total_steps(self, dataset: Any) -> int:
        """The steps of the whole job on this data, for a scheduler."""
        from regatta._loop.feed import Reader, is_function
        from regatta._loop.generators import keeping_generators
        from regatta._loop.steps import measure, own_shard

        session = self._session
        if self._steps is not None and self._steps.dataset is dataset:
            return session.count_steps(self._steps.data)
        with keeping_generators(self.device):
            own = Reader(dataset, None, list, session.job.seed).dataset(own_shard(session))
            data = measure(session, own, is_function(dataset), ticks=not self._looped)
        return session.count_steps(data)

    def fully_shard(self, model: "torch.nn.Module", blocks: Any = None) -> "torch.nn.Module":
        """Applies FSDP2 if the job shards, and otherwise does nothing. Call it before the optimiser
        is made.

        Args:
            model: It is changed in place, and given back.
            blocks: The modules that are gathered one at a time, or their class. By default they are
                the entries of the model's outermost ModuleLists and Sequentials.
        """
        if not self._session.welcome.sharded or self._peers is None:
            return model
        from regatta._loop.mesh.fsdp import Sharding

        if self._steps is not None:
            raise Unfit("run.fully_shard comes before the optimiser is made, and run.attach.")
        if self._sharding is None:
            self._sharding = Sharding()
            self._session.call(Call(connect=True))
        # A process that is only to describe its data or make the first weights has no group.
        if self._peers.joined:
            if hosted is not None:
                hosted.has_shards = True
            regather = self._session.job.strategy.fsdp.shard == "full"
            self._sharding.apply(model, blocks, self._peers.group, regather)
        return model

    def state_dict(self) -> "dict[str, torch.Tensor]":
        """After the loop: the job's final tensors, by their names in the results. Under `fsdp`
        only the main process gets them, and the others an empty dict."""
        if self._steps is None or not self._session.finished:
            raise Unfit("run.state_dict is for after a loop over run.batches.")
        if self._mesh is None or self._sharding is None:
            return {name: t.detach() for name, t in self._steps.weights.tensors().items()}
        if self._closed:
            raise Unfit("the job's results are written, so load their model.pt instead.")
        return self._mesh.replica.final_weights() if self.is_main else {}

    def attach(
        self,
        model: "torch.nn.Module",
        *others: Any,
        test: Any = None,
        evaluate: "Evaluate | None" = None,
    ) -> None:
        """Names the state that the job combines and stores. Nothing is wrapped.

        Args:
            model: On its device, and in its final form.
            others: Every optimiser, and whatever else changes in training and has `state_dict` and
                `load_state_dict`: schedulers, scalers, averages, a loss with parameters.
            test: A dataset for `evaluate`.
            evaluate: `evaluate(model, batches)` gives a dict of means over those batches' samples,
                and of `Pooled` figures. It runs in eval mode, without gradients.
        """
        from regatta._loop.steps import Steps

        if self._steps is not None or self._looped:
            raise Unfit("run.attach is called once, before the loop. Give it everything at once.")
        self._note_overruled("seed", chosen_seed())
        if self._session.welcome.sharded and self._sharding is None:
            raise Unfit(
                "the job's strategy is fsdp. Write run.fully_shard(model) before the optimiser "
                "is made."
            )
        if self._sharding is not None:
            self._sharding.check_optimizers(others)
        self._steps = Steps(self._session, self.device, model, others, test, evaluate)
        if self._peers is not None:
            from regatta._loop.mesh.steps import MeshSteps

            self._mesh = MeshSteps(self._steps, self._peers, self._sharding)

    def batches(
        self,
        dataset: Any,
        *,
        labels: Any = None,
        data_version: str | None = None,
        **loader_options: Any,
    ) -> Iterator[Any]:
        """Yields this worker's batches until the job ends. One batch is one step.

        Args:
            dataset: One with `__len__` and `__getitem__`, a function from a shard's number to such
                a dataset, or with local data an IterableDataset.
            labels: The class of each sample, for the partition `dirichlet`.
            data_version: Workers compare this, and do not read all their data to compare it.
            loader_options: Those of a DataLoader, but for the ones that choose the samples.
        """
        from regatta._loop.epochs import without_epochs

        events = self._prepare(dataset, labels, data_version, loader_options)
        return self._loop(events, without_epochs)

    def epochs(
        self,
        dataset: Any,
        *,
        labels: Any = None,
        data_version: str | None = None,
        **loader_options: Any,
    ) -> Iterator[Iterator[Any]]:
        """The batches of `batches`, as one iterator for each epoch. `run.epoch` has the epoch's
        number."""
        from regatta._loop.epochs import by_epoch

        events = self._prepare(dataset, labels, data_version, loader_options)
        steps = cast("Steps", self._steps)
        return self._loop(events, lambda own: by_epoch(own, steps), epochs=True)

    def _prepare(
        self, dataset: Any, labels: Any, data_version: str | None, options: Mapping[str, Any]
    ) -> _Events:
        if self._steps is None:
            raise Unfit("call run.attach(model, optimizer) before the loop.")
        self._begin_loop()
        # A process that trains alone has nobody to compare its data with.
        version = "" if self._alone and not self._session.launched else data_version
        if self._session.launched and options.get("num_workers"):
            start = partial(outlast_signals, options.get("worker_init_fn"))
            options = {**options, "worker_init_fn": start}
        return self._steps.events(self._train, dataset, labels, version, options)

    def _train(self, digest: int) -> Iterator[Any]:
        """The batches and epochs of the job's strategy."""
        if self._mesh is None:
            from regatta._loop.hub_steps import hub_events

            yield from hub_events(cast("Steps", self._steps), digest)
            return
        from regatta._loop.mesh.joint_steps import JointSteps
        from regatta._loop.mesh.local_steps import LocalSteps

        with ExitStack() as stack:
            if self._alone is not None:
                stack.enter_context(passing_signals(self._alone.send_signal))
            if self._session.welcome.steps_together:
                train = stack.enter_context(JointSteps(self._mesh)).train
            else:
                train = LocalSteps(self._mesh).train
            yield from self._mesh.events(train, digest)

    def rounds(self, model: Any, evaluate: EvaluateShard | None = None) -> Iterator[RoundTask]:
        """For a trainer that owns its loop: yields a task for each round and shard to train, with
        the global weights in `model`. That is a Module, or a dict of NumPy arrays.

        `evaluate(task)` gives the number of one shard's test samples, and a dict of means."""
        if self._steps is not None:
            raise Unfit("run.rounds takes the model itself. Remove run.attach, or use run.batches.")
        self._begin_loop()
        device = self.device if "torch" in sys.modules else None
        self._rounds = Rounds(self._session, model, device, self.config, evaluate)
        return self._loop(self._rounds.tasks(), iter)

    def _begin_loop(self) -> None:
        if self._looped:
            raise Unfit(
                "a job has one loop, and run.batches yields all its epochs. For code around each, "
                "write `for batches in run.epochs(dataset):` and then `for batch in batches:`."
            )
        self._looped = True

    def _loop(self, events: _Events, shape: _Shape, epochs: bool = False) -> Loop:
        items = self._shaped(events, shape)

        def on_left() -> None:
            loop = self._steps or self._rounds
            if loop is not None and loop.stopping and os.getpid() == self._process:
                items.close()

        return Loop(items, on_left, epochs)

    def _shaped(self, events: _Events, shape: _Shape) -> _Events:
        """Yields what `shape` makes of the events. Closing this does not close `events`, which
        `_leave` may still have to run to their end."""
        from regatta._loop.alone import results_around, script_name

        self._events = events
        try:
            yield from shape(itertools.chain(events))
        finally:
            self._leave()
            # A notebook's process does not exit, so its results are written when the loop ends.
            if self._alone is not None and script_name() is None:
                with suppress(Unfit):
                    self.close()
                self.out_dir = results_around(self.out_dir) / "out"
                self.out_dir.mkdir(parents=True, exist_ok=True)

    def _leave(self) -> None:
        """Closes the events. If the script has left its loop after `stop`, this first runs the job
        to its end without the script."""
        events, loop, self._events = self._events, self._steps or self._rounds, None
        if events is not None and loop is not None:
            if loop.stopping:
                loop.leaving = True
                try:
                    collections.deque(events, maxlen=0)
                except BaseException as error:
                    # Python ignores an exception that is raised while a `break` ends the loop, so
                    # `close` raises it later.
                    self._late_error = error
            events.close()

    def _step(self, method: str) -> "Step":
        if self._steps is None or self._steps.step is None:
            raise Unfit(f"run.{method} is for the body of a loop over run.batches.")
        return self._steps.step

    def micro_batches(
        self, batch: Any, count: Callable[[Any], Any] | None = None
    ) -> Iterator[tuple[Any, float]]:
        """Yields the parts of a batch by the job's `micro_batch_size`, each with the share by which
        to scale its mean loss. If the loss is a mean over something other than samples, such as
        tokens, `count(part)` gives their number. A part that counts 0 is left out."""
        step = self._step("micro_batches")
        size = self._session.job.micro_batch_size or step.samples
        rows = [slice(at, min(at + size, step.samples)) for at in range(0, step.samples, size)]
        parts = [take_rows(batch, own, step.samples) for own in rows] if len(rows) > 1 else [batch]
        counts = [float(own.stop - own.start) for own in rows]
        if count is not None:
            counts = [_weight(count(part)) for part in parts]
            step.weigh(sum(counts))
            if not any(counts):
                step.skip()
        shares = [own and own / sum(counts) for own in counts]
        yield from step.passes(list(zip(parts, shares, strict=True)))

    def weight(self, count: Any) -> None:
        """Gives this batch the weight `count`, such as its number of tokens, instead of its
        samples."""
        self._step("weight").weigh(_weight(count))

    def skip(self) -> None:
        """This batch is left untrained on purpose."""
        self._step("skip").skip()

    def stop(self) -> None:
        """The job succeeds at its next commit, and the loop then ends. A `break` may follow."""
        loop = self._steps or self._rounds
        if loop is None:
            raise Unfit("run.stop is for the body of the loop.")
        loop.stopping = True

    def log(self, **figures: Any) -> None:
        """Adds to the round's named means, each with the weight of the batch in hand. It never
        waits for a GPU. "loss" is the job's training loss."""
        loop, step = self._steps or self._rounds, self._steps and self._steps.step
        if self._rounds is not None and self._rounds.means is not None:
            self._rounds.tick()
        if loop is None or loop.means is None:
            if figures:
                warnings.warn("run.log outside a round is not recorded.", stacklevel=2)
            return
        if self._steps is not None:
            self._steps.figures.logged.update(figures)
        for name, value in figures.items():
            loop.means.add(name, value, step.log_weight() if step else 1)

    def close(self) -> None:
        """Ends the script's part, as the end of its process does. Under `python`, it returns once
        the results are written."""
        if self._closed:
            return
        self._closed = True
        self._leave()
        if self._alone is not None and not self._session.finished:
            self._alone.abandon()
        if self._late_error is not None:
            raise self._late_error
        if not self._session.finished:
            raise Unfit(
                LEFT_THE_LOOP
                if self._looped
                else "the script never went through run.batches or run.rounds."
            )
        if self._alone is not None:
            _flush_files()
            # The job may end, and the host with it, before the last commit is answered.
            try:
                self._session.call_while_finished(Call(commit=Work()))
            except Ended:
                self._alone.abandon()
            if self._alone.wait() != 0:
                raise RegattaError("the job has failed, for the reason above.")

    def _close_at_exit(self) -> None:
        if os.getpid() != self._process or self._closed:
            return
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        # Python has reported an exception already, and exits with a code that says so.
        crashed = hasattr(sys, "last_value")
        try:
            self.close()
        except BaseException as error:
            if crashed:
                return
            if not isinstance(error, Unfit | RegattaError | Ended):
                traceback.print_exception(error)
            elif not isinstance(error, Ended) and not self._session.hung_up:
                print(f"error: {error}", file=sys.stderr, flush=True)
            # The host's code tells a launch that was stopped from one that has failed.
            code = self._alone.wait() if self._alone and self._session.hung_up else 1
            # An exit handler has no other way to set the exit code.
            os._exit(max(code, 1))


def _weight(count: Any) -> float:
    weight = number("count", count)
    if not 0 <= weight < math.inf:
        raise Unfit("a batch's weight must be a finite number of 0 or more.")
    return weight


def _flush_files() -> None:
    """The script may have left a file of `out_dir` open, for the interpreter's end to close."""
    for thing in gc.get_objects():
        if type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                thing.flush()
