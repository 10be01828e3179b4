"""The Python and Go clients against servers with TLS and tokens."""

import hashlib
import logging
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import regatta
from regatta._log import flush_log
from tests.clients.conftest import Site
from tests.clients.test_languages import follow_recipe, need, run
from tests.clients.workload import Net, focal_loss, job_for, make_data
from tools.processes import free_port, until

FILES = {"tls_ca": "ca.crt", "tls_cert": "tls.crt", "tls_key": "tls.key", "token_file": "token"}
HOLDERS = ["--host=localhost", "--worker=t*", "--worker=w0", "--user=me", "--viewer=screen"]


class SecureSite(Site):
    """Its client, its commands and its threads each have a folder of their own."""

    def __init__(self, folder):
        super().__init__(folder)
        self.keys = folder / "keys"
        self.issue(*HOLDERS)
        self.server, self.user = self.keys / "server", self.keys / "users/me"
        self.worker = self.keys / "workers/tany"
        self.env["REGATTA_CREDENTIALS"] = str(self.user)
        self.client.close()
        self.client = regatta.Client(self.address, credentials=self.user, patience=20)

    def issue(self, *flags):
        self.cli("credentials", self.keys, *flags)

    def start_server(self, name, *arguments):
        return super().start_server(name, *arguments, f"--credentials={self.server}")

    def start_thread(self, **arguments):
        return super().start_thread(**{"credentials": self.worker} | arguments)

    def file(self, content):
        path = self.fresh_path("file")
        path.write_bytes(content)
        return path

    def expired_token(self, role, name):
        token = f"the-old-token-of-{name}".encode()
        digest = hashlib.sha256(token).hexdigest()
        with (self.server / "tokens").open("a") as tokens:
            tokens.write(f"{role} {name} sha256:{digest} 2020-01-01T00:00:00Z\n")
        return self.file(token)

    def check_discreet(self, text):
        assert "the-old-token" not in text
        for path in self.folder.glob("*keys/*/*/token"):
            assert path.read_text().strip() not in text
        for path in self.folder.glob("*keys/*/*/tls.key"):
            assert path.read_text().splitlines()[1] not in text


@pytest.fixture
def secure(tmp_path):
    with SecureSite(tmp_path) as site:
        yield site


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A coordinator with mutual TLS and a queued job, and things that it must not accept."""
    with SecureSite(tmp_path_factory.mktemp("strict")) as site:
        site.cli("credentials", site.folder / "other-keys", *HOLDERS)
        site.stranger = site.folder / "other-keys/users/me"
        site.expired = site.expired_token("user", "me")
        site.expired_worker = site.expired_token("worker", "t*")
        site.start_coordinator("--mutual-tls")
        site.job_id = site.submit(job_for(model={"external": {"name": "nobody"}}))
        yield site


class Refused(Exception):
    pass


@pytest.fixture(params=["python", "go"])
def submit(request, strict, monkeypatch, caplog):
    """Submits a job with just these arguments and variables, or raises Refused."""
    path = strict.write(job_for(model={"external": {"name": "nobody"}}))

    def in_python(address, variables, files):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            try:
                with regatta.Client(address, patience=0, **files) as client:
                    strict.check_discreet(repr(vars(client)))
                    return client.submit(path), ""
            except (ValueError, regatta.RegattaError) as error:
                return "", f"{error} {error!r} {caplog.text}"

    def in_go(address, variables, files):
        flags = [f"-{name.replace('_', '-')}={value}" for name, value in files.items()]
        program = request.getfixturevalue("go_client")
        done = run(program, f"-coordinator={address}", *flags, "submit", path, env=variables)
        assert (done.returncode == 0) == (done.stderr == "")
        return done.stdout.strip(), done.stderr

    def attempt(address=strict.address, variables=None, **files):
        caller = in_python if request.param == "python" else in_go
        job_id, refusal = caller(address, variables or {}, files)
        strict.check_discreet(refusal)
        if refusal:
            raise Refused(refusal)
        return job_id

    return attempt


def singly(folder, *but):
    return {name: folder / file for name, file in FILES.items() if name not in but}


def as_variables(files):
    return {f"REGATTA_{name.upper()}": path for name, path in files.items()}


def test_a_folder_or_single_files_serve_as_arguments_or_variables(strict, submit):
    own, other = strict.user, strict.stranger
    padded = strict.file(b"\xef\xbb\xbf " + (own / "token").read_bytes() + b"\r\n")
    for job_id in [
        submit(credentials=own),
        submit(**singly(own)),
        submit(variables={"REGATTA_CREDENTIALS": own}),
        submit(variables=as_variables(singly(own))),
        submit(credentials=own, token_file=padded),
        # An argument comes before its variable, and both before the folder.
        submit(variables=as_variables(singly(other)), **singly(own)),
        submit(variables=as_variables(singly(own)), credentials=other),
    ]:
        assert strict.status(job_id)["state"] == "queued"


def test_without_an_authority_the_systems_roots_decide(strict, submit):
    files = singly(strict.user, "tls_ca")
    with pytest.raises(Refused, match="not trusted under the roots of this system"):
        submit(**files)
    job_id = submit(variables={"SSL_CERT_FILE": strict.user / "ca.crt"}, **files)
    assert strict.status(job_id)["state"] == "queued"


def test_a_missing_wrong_or_expired_token_is_refused(strict, submit):
    for token, message in [
        (None, "needs a token"),
        (strict.stranger / "token", "not known here"),
        (strict.expired, "expired at 2020"),
        (strict.keys / "viewers/screen/token", "viewer"),
    ]:
        with pytest.raises(Refused, match=message):
            submit(**singly(strict.user, "token_file"), **({"token_file": token} if token else {}))


def test_a_failure_of_tls_names_its_cause(strict, submit):
    own, other = strict.user, strict.stranger
    foreign_pair = singly(other, "tls_ca", "token_file")
    for files, message in [
        ({}, "it uses TLS"),
        ({"credentials": own, "tls_ca": other / "ca.crt"}, "not trusted under .*other-keys"),
        (singly(own, "tls_cert", "tls_key"), "demands a client certificate"),
        ({"credentials": own} | foreign_pair, "refuses the client certificate .*other-keys"),
    ]:
        with pytest.raises(Refused, match=message):
            submit(**files)
    with pytest.raises(Refused, match="no coordinator answers"):
        submit(f"127.0.0.1:{free_port()}", credentials=own)


def test_an_expired_certificate_is_refused(strict, submit):
    need("openssl")
    authority, old = strict.keys / "authority", strict.fresh_path("old.crt")
    signer = ["-CA", authority / "ca.crt", "-CAkey", authority / "ca.key"]
    done = run("openssl", "x509", "-in", strict.user / "tls.crt", *signer, "-days=0", "-out", old)
    assert done.returncode == 0, done.stderr
    time.sleep(1.1)  # It lasts for the second in which it was signed.
    with pytest.raises(Refused, match=r"old\.crt, which has expired"):
        submit(credentials=strict.user, tls_cert=old)


def test_no_token_goes_to_a_plain_server_or_to_another_host(strict, submit, site):
    site.start_coordinator()
    with pytest.raises(Refused, match="it does not use TLS"):
        submit(site.address, credentials=strict.user)
    site.processes["coordinator"].kill()
    site.address = f"127.0.0.2:{free_port()}"
    site.start_coordinator(f"--credentials={strict.server}")
    with pytest.raises(Refused, match=r"not trusted .*127\.0\.0\.2"):
        submit(site.address, credentials=strict.user)


def test_files_that_cannot_serve_are_named_and_never_shown(strict, submit):
    own = strict.user
    token, key = ((own / name).read_text() for name in ("token", "tls.key"))
    for files, message in [
        ({"credentials": own / "absent"}, "no such folder"),
        ({"credentials": strict.keys}, "Name one holder's folder"),
        ({"token_file": token.strip()}, "token.file: there is no such file"),
        ({"credentials": own, "tls_key": key}, "tls.key: there is no such file"),
        ({"token_file": own / "tls.key"}, "one word"),
        ({"token_file": strict.file(b"\n")}, "one word"),
        ({"token_file": strict.file(b"a" * 5000)}, "one word"),
        ({"tls_ca": own / "token"}, "not a certificate"),
        ({"tls_cert": own / "tls.crt"}, "go together"),
        ({"credentials": own, "tls_key": strict.stranger / "tls.key"}, "and its unencrypted key"),
    ]:
        with pytest.raises(Refused, match=message):
            submit(**files)


def test_python_tells_refusals_apart_by_their_code(strict):
    with regatta.Client(strict.address, credentials=strict.keys / "viewers/screen") as viewer:
        assert viewer.status(strict.job_id).id == strict.job_id
        with pytest.raises(regatta.CallFailed) as refused:
            viewer.cancel(strict.job_id)
    assert refused.value.code == "PERMISSION_DENIED"
    late = regatta.Client(strict.address, credentials=strict.user, token_file=strict.expired)
    with late, pytest.raises(regatta.CallFailed) as refused:
        late.wait(strict.job_id)
    assert refused.value.code == "UNAUTHENTICATED"


def test_a_token_file_that_is_being_rewritten_fails_no_call(strict, caplog):
    token = strict.file((strict.user / "token").read_bytes())
    with regatta.Client(strict.address, credentials=strict.user, token_file=token) as client:
        token.write_text("")
        assert [client.status(strict.job_id).id for _ in range(2)] == [strict.job_id] * 2
        flush_log()
        assert caplog.text.count("The last token is used") == 1
        shutil.copy(strict.expired, token)
        with pytest.raises(regatta.CallFailed, match="expired"):
            client.status(strict.job_id)


def test_a_worker_that_is_not_let_in_says_why_and_ends(strict, caplog):
    caplog.set_level(logging.INFO)
    for arguments, message in [
        (singly(strict.worker, "token_file"), "needs a token"),
        (singly(strict.worker) | {"token_file": strict.expired_worker}, "expired at 2020"),
        (singly(strict.user), "user"),
        (singly(strict.keys / "workers/w0"), "cannot act as worker"),
    ]:
        place = {"coordinator": strict.address, "state_dir": strict.folder, "exit_when_idle": 20}
        worker = regatta.Worker(
            Net(), make_data(), loss_fn=focal_loss, name="net", id="t0", **place, **arguments
        )
        with pytest.raises(regatta.WorkerFailed, match=f"refuses this worker: .*{message}") as end:
            worker.run()
        strict.check_discreet(f"{end.value} {vars(worker)} {caplog.text}")


def test_a_waiting_worker_names_a_failure_of_tls(strict, caplog):
    strict.start_thread(credentials=None)
    strict.start_thread(tls_ca=strict.stranger / "ca.crt")
    causes = ("it uses TLS", "not from the authority")
    until(lambda: all(cause in caplog.text for cause in causes), "both warnings")
    strict.stop_threads()


def test_a_worker_that_the_lighthouse_does_not_know_ends(secure):
    outdated = secure.file((secure.server / "tokens").read_bytes())
    secure.issue("--worker=late")
    secure.start_lighthouse(f"--token-file={outdated}")
    secure.start_coordinator()
    secure.env["REGATTA_CREDENTIALS"] = str(secure.keys / "workers/late")
    worker = secure.start_python("late")
    assert worker.wait() == 1
    assert re.search("the lighthouse refuses this worker: .*not known here", worker.output())
    secure.check_discreet(worker.output())


def test_tokens_are_replaced_under_a_job_and_its_watchers(secure, go_client, caplog):
    caplog.set_level(logging.INFO)
    secure.start_lighthouse("--mutual-tls")
    secure.start_coordinator("--mutual-tls")
    # Copies, as on other machines, so that the test decides when a new token arrives.
    worker_token = secure.file((secure.worker / "token").read_bytes())
    user_token = secure.file((secure.user / "token").read_bytes())
    for _ in range(2):
        secure.start_thread(token_file=worker_token)
    job_id = secure.submit(job_for({"fedavg": {"rounds": 10**6}}))
    go = secure.start("go", go_client, f"-token-file={user_token}", "watch", job_id)
    client = regatta.Client(secure.address, credentials=secure.user, token_file=user_token)
    with ThreadPoolExecutor() as pool, client:
        python = pool.submit(client.wait, job_id, timeout=90)

        def see_go_pass(number):
            until(lambda: int(re.findall(r"round (\d+) of", go.output())[-1]) > number, "rounds")

        go.expect(r"round \d+ of")
        see_go_pass(1)

        # The user's new token is in place before the old one ends. The workers' comes late.
        secure.issue("--user=me", "--worker=t*", "--overlap=3s")
        shutil.copy(secure.user / "token", user_token)
        until(lambda: caplog.text.count("refused by the coordinator") == 2, "the workers' refusal")
        shutil.copy(secure.worker / "token", worker_token)
        see_go_pass(secure.status(job_id)["round"] + 2)
        assert not python.done()
        assert f"job {job_id}:" not in caplog.text, "a task failed"

        secure.issue("--revoke=me")
        assert python.exception(20).code == "UNAUTHENTICATED"
    assert go.wait() == 1 and "revoked" in go.output()
    secure.check_discreet(caplog.text + go.output() + str(python.exception()))


def test_python_trains_and_go_downloads_under_mutual_tls(secure, go_client):
    secure.start_coordinator("--mutual-tls")
    secure.start_thread()
    results = secure.train(job_for(count=1))
    path = secure.folder / "go.safetensors"
    assert run(go_client, "download", results.summary["id"], path, env=secure.env).returncode == 0
    expected = load_file(results.folder / "model.safetensors")
    torch.testing.assert_close(load_file(path), expected, atol=0, rtol=0)


def test_the_grpcurl_recipe_keeps_the_token_out_of_its_arguments(secure):
    need("grpcurl", "jq")
    calls, spy = secure.folder / "calls", secure.folder / "bin/grpcurl"
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\necho "$@" >>"{calls}"\nexec "{shutil.which("grpcurl")}" "$@"\n')
    spy.chmod(0o755)
    secure.env["PATH"] = f"{spy.parent}:{secure.env['PATH']}"
    secure.start_coordinator("--mutual-tls")
    assert "JOB_STATE_SUCCEEDED" in follow_recipe(secure, "grpcurl")
    assert calls.read_text().count("authorization") == 3
    secure.check_discreet(calls.read_text())
