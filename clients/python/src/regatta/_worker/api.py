"""The class that users see."""

import logging
import math
import os
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from regatta._credentials import Credentials, Location
from regatta._errors import WorkerFailed
from regatta._log import flush_log, log
from regatta._loop.device import choose_device, describe_device
from regatta._loop.errors import Ended, Unfit
from regatta._loop.session import Session
from regatta._proxy import is_loopback
from regatta._rpc import coordinator_address
from regatta._worker import identity
from regatta._worker.daemon import INTERRUPT, Daemon
from regatta._worker.data import length_of, tag_of
from regatta._worker.device import is_usable
from regatta._worker.job import Job
from regatta._worker.objective import EvalStep, LossFn, TrainStep, choose_objective
from regatta._worker.workload import Samples, Workload, model_source

_log = logging.getLogger("regatta")
# In seconds.
_FOR_EVER = 1e9


class Worker:
    """Trains `model` on `dataset`, for jobs whose model is `{"external": {"name": name}}`.

    Args:
        model: A module, whose present weights are where each job starts. Or a function that makes
            one, which is called for each job after seeding PyTorch with the job's seed.
        dataset: Anything with `__len__` and `__getitem__`.
        name: What jobs call this model.
        loss_fn: `loss_fn(model(inputs), targets)` gives a batch's mean loss.
        train_step: Instead of `loss_fn`: `train_step(model, batch)` gives it, or that and the
            number of targets that it is the mean of. A job's `micro_batch_size` needs the number.
        eval_step: `eval_step(model, batch)` gives the mean loss to evaluate by, or that and the
            number of samples that were predicted rightly.
        test_dataset: Without it, the job's `evaluation.holdout` of `dataset` is evaluated on.
        collate_fn: Makes a batch of a list of samples, as for a DataLoader.
        data_version: Workers compare this, and do not read all their data to compare it.
        policy: A file with the site's rules for which jobs it takes, as for `worker --policy`.
        min_rows: The fewest of its samples that a job may train on, or be told the
            evaluation of. By default REGATTA_MIN_ROWS, or 10. Only with 0 do the texts of
            exceptions, which may quote a sample, leave the worker.
        coordinator: HOST:PORT. By default REGATTA_COORDINATOR, or localhost:29520.
        credentials: A folder that `coordinator credentials` made. By default REGATTA_CREDENTIALS.
        tls_ca: The authority to trust. By default REGATTA_TLS_CA, or that folder's ca.crt.
        tls_cert: For mutual TLS. By default REGATTA_TLS_CERT, or that folder's tls.crt.
        tls_key: Its key. By default REGATTA_TLS_KEY, or that folder's tls.key.
        token_file: Read for each call. By default REGATTA_TOKEN_FILE, or that folder's token.
        id: A name that stays across restarts. By default REGATTA_ID, or HOST-NAME-N.
        device: "auto", "cpu", "cuda" or "cuda:N". By default REGATTA_DEVICE, or "auto".
        labels: For a job's `workers.labels`.
        open_mesh: Allow a mesh with workers on other machines, whose tensors anyone on that network
            can read or alter. By default REGATTA_OPEN_MESH.
        advertise: This machine's address for those workers. By default REGATTA_ADVERTISE.
        state_dir: The folder for the snapshot of a task. By default REGATTA_STATE_DIR, or
            ~/.local/state/regatta/worker.
        grace: The seconds that a task may go on for after SIGTERM, Ctrl-C or `stop`.
        exit_when_idle: Return after this many seconds without a job or a coordinator.
    """

    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module],
        dataset: Samples,
        *,
        name: str,
        loss_fn: LossFn | None = None,
        train_step: TrainStep | None = None,
        eval_step: EvalStep | None = None,
        test_dataset: Samples | None = None,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        data_version: str | None = None,
        min_rows: int | None = None,
        policy: Location = None,
        coordinator: str | None = None,
        credentials: Location = None,
        tls_ca: Location = None,
        tls_cert: Location = None,
        tls_key: Location = None,
        token_file: Location = None,
        id: str | None = None,
        device: str | torch.device | None = None,
        labels: Mapping[str, str] | None = None,
        open_mesh: bool | None = None,
        advertise: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        grace: float = 25,
        exit_when_idle: float = math.inf,
    ) -> None:
        if not (grace >= 0 and exit_when_idle > 0):
            raise ValueError("grace must be 0 seconds or more, and exit_when_idle more than 0.")
        for samples in (dataset, test_dataset):
            if samples is not None:
                length_of(samples)
        self._name = identity.check_id("name", name)
        given_id = id or os.environ.get("REGATTA_ID")
        self._id = given_id and identity.check_id("id", given_id)
        self._labels = identity.check_labels(labels or {})
        self._coordinator = coordinator_address(coordinator)
        self._credentials = Credentials(credentials, tls_ca, tls_cert, tls_key, token_file)
        self._state_dir = Path(
            state_dir or os.environ.get("REGATTA_STATE_DIR") or identity.default_state_dir()
        )
        own_mesh = os.environ.get("REGATTA_OPEN_MESH") if open_mesh is None else str(open_mesh)
        self._mesh_settings = {
            "open-mesh": own_mesh or None,
            "advertise": advertise or os.environ.get("REGATTA_ADVERTISE") or None,
        }
        self._grace = grace
        self._exit_when_idle = exit_when_idle
        self._stop_requests = 0
        self._daemon: Daemon | None = None
        place = choose_device(device or os.environ.get("REGATTA_DEVICE") or "auto")
        if isinstance(loss_fn, nn.Module):
            loss_fn.to(place)
        self._policy = policy
        self._workload = Workload(
            objective=choose_objective(loss_fn, train_step, eval_step),
            fresh_model=model_source(model, place),
            dataset=dataset,
            test_dataset=test_dataset,
            collate=collate_fn,
            data_version=data_version,
            min_rows=identity.choose_floor(min_rows),
            own_cluster=is_loopback(self._coordinator) and self._credentials.for_channel is None,
            device=place,
        )

    def run(self) -> None:
        """Serves one job after another, on this thread, until it is drained or idle for too long.

        It waits for a coordinator that is not there. On the main thread it takes SIGTERM and Ctrl-C
        as `stop`. It seeds the global random generators, so run one worker in a process.

        Raises WorkerFailed if the cluster does not let it in, if another worker has its id, or if
        it needs a new process.
        """
        with ExitStack() as stack:
            stack.enter_context(_visible_log())
            stack.callback(flush_log)
            stack.callback(setattr, self, "_stop_requests", 0)
            worker_id = self._id or stack.enter_context(
                identity.claim_default_id(self._name, tag_of(self._workload), self._state_dir)
            )
            device = self._workload.device
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            log.info("worker %s for %r", worker_id, self._name)
            daemon = Daemon(
                f"external:{self._name}", describe_device(device), self._flags(worker_id)
            )
            stack.callback(daemon.close)
            stack.callback(setattr, self, "_daemon", None)
            self._daemon = daemon
            for request in range(min(self._stop_requests, 2)):
                daemon.ask_to_leave(again=request > 0)
            if daemon.on_main_thread:
                stack.enter_context(_handling(signal.SIGTERM, lambda *_: self.stop()))
                stack.enter_context(_handling(signal.SIGINT, lambda *_: self.stop()))
                stack.enter_context(_handling(INTERRUPT, daemon.on_interrupt))
            while True:
                with daemon.next_job() as link, suppress(Ended):
                    if link is None:
                        break
                    self._serve(Session(link))
        daemon.check_end()

    def stop(self) -> None:
        """Has `run` finish its task and return. A second call abandons the task. Any thread or
        signal handler may call it."""
        self._stop_requests += 1
        if daemon := self._daemon:
            daemon.ask_to_leave(again=self._stop_requests > 1)

    def _flags(self, worker_id: str) -> list[str]:
        settings: dict[str, object] = {
            "coordinator": self._coordinator,
            "id": worker_id,
            "state-dir": self._state_dir,
            "min-rows": min(self._workload.min_rows, 2**32 - 1),
            "policy": self._policy,
            "grace": f"{min(self._grace, _FOR_EVER):f}s",
            "exit-when-idle": f"{min(self._exit_when_idle, _FOR_EVER):f}s",
            **self._credentials.files,
            **self._mesh_settings,
        }
        labels = [f"--label={key}={value}" for key, value in self._labels.items()]
        return [
            f"--{name}={value}" for name, value in settings.items() if value is not None
        ] + labels

    def _serve(self, session: Session) -> None:
        """An exception fails the task in hand. Only the host ends a job."""
        job: Job | None = None
        while True:
            try:
                job = job or Job(session, self._workload)
                job.serve()
            except Exception as error:
                # With a floor on rows, the daemon withholds the exception's text, so log it here.
                # Without one, the daemon logs it all.
                if session.welcome.min_rows and (error.__cause__ or not isinstance(error, Unfit)):
                    log.info("%s", "".join(traceback.format_exception(error)).rstrip())
                session.fail(error)
                if not is_usable(self._workload.device):
                    raise WorkerFailed(
                        f"{self._workload.device} is lost to this process. Start the worker again."
                    ) from error


@contextmanager
def _handling(number: signal.Signals, handler: Callable[..., None]) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if before is None else before)


@contextmanager
def _visible_log() -> Iterator[None]:
    """Logs to stderr, unless the program has set up logging. A silent worker looks hung."""
    with ExitStack() as stack:
        if not _log.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("%(asctime)s %(levelname).1s %(message)s"))
            _log.addHandler(handler)
            stack.callback(_log.removeHandler, handler)
            stack.callback(_log.setLevel, _log.level)
            _log.setLevel(_log.level or logging.INFO)
        yield
