"""Does the tasks of one job."""

import hmac
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from regatta._disk import discard
from regatta._worker.data import DATA_FORMAT, JobData
from regatta._worker.errors import Rejected, Unfit
from regatta._worker.hub import Hub
from regatta._worker.learner import Learner
from regatta._worker.loops import Evaluation, Training, train
from regatta._worker.plan import is_local, plan_batches, rate_at
from regatta._worker.rounds import Rounds
from regatta._worker.snapshot import Snapshot
from regatta._worker.tensors import Tensors
from regatta._worker.workload import Workload
from regatta.v1.hub_pb2 import Assignment, DataSummary, Task, TaskResult

# Takes a phase and how much of it is done. It raises TakenBack if the task is no longer wanted.
Pulse = Callable[[str, float], None]


class TaskRunner:
    """Every task sets the weights and the optimiser's state that it starts from, so one that fails
    or is taken back changes no later one."""

    def __init__(
        self,
        assignment: Assignment,
        workload: Workload,
        snapshot: Path,
        pulse: Pulse,
        note: Callable[[str], None],
    ) -> None:
        self._job_id = assignment.job_id
        self._job = assignment.job
        self._workload = workload
        self._snapshot = snapshot
        self._pulse = pulse
        self._note = note
        # A job keeps the split that it began with.
        data_format = assignment.data.format if assignment.HasField("data") else DATA_FORMAT
        if data_format not in (0, DATA_FORMAT):
            raise Unfit("the job reads its data by newer rules. Upgrade the regatta package.")
        self._data = JobData(self._job, workload, data_format)
        self._evaluation = Evaluation(self._data.evaluated)
        self._digest = self._data.digest(partial(pulse, "loading"))
        self._start_afresh()
        self._summary = DataSummary(
            train_samples=len(self._data.train.indices),
            test_samples=0 if self._data.evaluation_withheld else len(self._data.test.indices),
            digest=0 if is_local(self._job) else self._digest,
            weights_digest=self._learner.model.frozen_digest(),
            evaluation_withheld=self._data.evaluation_withheld,
            format=data_format,
        )
        if data_format != 0 and workload.test_dataset is None:
            self._summary.holdout = self._job.evaluation.holdout
        if is_local(self._job):
            salted = hmac.new(self._job_id.encode(), str(self._digest).encode(), "sha256")
            self._summary.fingerprint = zlib.crc32(salted.hexdigest().encode()) | 1

    def run(self, assignment: Assignment, hub: Hub) -> None:
        task = assignment.task
        if task.HasField("describe"):
            hub.submit(TaskResult(data=self._summary))
            return
        self._check_agreement(assignment.data)
        if assignment.fingerprint not in (0, self._summary.fingerprint):
            raise Unfit(
                "its local data has changed since this shard trained on it. Put that data back, or "
                "start a new job from this one's model with model.init_from."
            )
        if task.HasField("initialize"):
            self._initialize(hub)
        elif task.HasField("train"):
            self._train(task, hub)
        elif task.HasField("evaluate") and self._data.evaluation_withheld:
            hub.submit(TaskResult())
        elif task.HasField("evaluate"):
            self._load_model(task, hub)
            on_batch = partial(self._pulse, "evaluating")
            on_batch(0)
            hub.submit(self._evaluation.run(self._learner, task.evaluate.range, on_batch))
        else:
            raise Unfit("this worker does not know the task. Upgrade the regatta package.")

    def _start_afresh(self) -> None:
        model = self._workload.fresh_model(self._job.seed)
        self._learner = Learner(self._job, self._workload, model)
        self._rounds = Rounds(self._job, self._learner)
        # The last model fetched, and its digest.
        self._fetched: tuple[int, Tensors] | None = None
        self._untouched = True

    def _check_agreement(self, agreed: DataSummary) -> None:
        """The coordinator checks what is described. This is for data that was read again since."""
        own = self._summary
        if own.weights_digest != agreed.weights_digest or (
            not is_local(self._job)
            and (own.digest, own.train_samples) != (agreed.digest, agreed.train_samples)
        ):
            raise Unfit(
                "its data or frozen weights have changed since it joined the job. Restore them."
            )

    def _initialize(self, hub: Hub) -> None:
        if not self._untouched:
            self._start_afresh()
        model = self._learner.model
        if self._job.model.HasField("init_from"):
            self._pulse("fetching", 0)
            try:
                model.load_given(hub.fetch().values)
            except Unfit as error:
                raise Unfit(f"model.init_from {self._job.model.init_from!r}: {error}") from None
        self._pulse("sending", 0)
        hub.submit(TaskResult(), model.whole())

    def _load_model(self, task: Task, hub: Hub) -> Tensors:
        if self._fetched is None or self._fetched[0] != task.model_digest:
            self._pulse("fetching", 0)
            self._fetched = None
            layout, values = hub.fetch()
            self._learner.model.check_layout(layout)
            self._fetched = task.model_digest, values
        self._untouched = False
        self._learner.model.load(self._fetched[1])
        return self._fetched[1]

    def _train(self, task: Task, hub: Hub) -> None:
        start = self._load_model(task, hub)
        self._pulse("training", 0)
        self._rounds.begin(task.train.committed_samples)
        stream = self._data.stream(task.train.shard)
        key = f"{self._job_id}/{self._digest}/{task.train.resume_key}"
        work = Training(
            split=self._data.train,
            stream=stream,
            plan=plan_batches(self._job, task.train, stream.epoch_size, hub.lease),
            rate=partial(rate_at, self._job, task.train, stream.epoch_size),
            snapshot=Snapshot(self._snapshot, key, self._learner, self._note),
        )
        result = train(self._learner, work, partial(self._pulse, "training"))
        self._learner.model.check_constants()
        self._pulse("sending", 0)
        try:
            hub.submit(result, self._rounds.finish(start) if result.samples else None)
        except Rejected:
            # The next try must not start from what was rejected.
            discard(self._snapshot)
            raise
