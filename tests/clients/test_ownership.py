"""A job belongs to its submitter."""

import json
from contextlib import ExitStack

import pytest

import regatta
from tests.clients.test_languages import run
from tests.clients.test_security import SecureSite
from tests.clients.workload import job_for
from tools.processes import until

WAITING = job_for(model={"external": {"name": "nobody"}})


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Its own client is the user "me". `other` is another user's, and `boss` an admin's."""
    with SecureSite(tmp_path_factory.mktemp("shared")) as site, ExitStack() as clients:
        site.issue("--user=other", "--admin=boss")
        site.start_coordinator()
        site.start_thread()
        site.other, site.boss = (
            clients.enter_context(regatta.Client(site.address, credentials=site.keys / holder))
            for holder in ("users/other", "admins/boss")
        )
        yield site


def command(site, holder, *arguments, code=0):
    return site.cli(*arguments, "--credentials", site.keys / holder, code=code).stderr


def test_another_user_sees_a_job_and_can_do_nothing_to_it(shared, go_client, tmp_path):
    finished, waiting = shared.train(job_for(count=1)).summary["id"], shared.submit(WAITING)
    other = shared.other
    status = regatta.as_dict(other.status(finished))
    assert status == json.loads(shared.cli("status", finished, "--json").stdout)
    assert (status["owner"], status["left_out"], status["evaluation_withheld"]) == ("me", [], [])
    assert list(other.log(finished))
    for action in (
        lambda: other.download(finished, tmp_path / "out"),
        lambda: other.pause(waiting),
        lambda: other.resume(waiting),
        lambda: other.cancel(waiting),
    ):
        with pytest.raises(regatta.CallFailed, match="belongs to me") as refused:
            action()
        assert refused.value.code == "PERMISSION_DENIED"
    assert "belongs to me" in command(shared, "users/other", "delete", finished, code=1)
    env = shared.env | {"REGATTA_CREDENTIALS": str(shared.keys / "users/other")}
    assert "belongs to me" in run(go_client, "download", finished, tmp_path / "m", env=env).stderr
    assert list(tmp_path.iterdir()) == []
    assert [shared.status(job)["state"] for job in (finished, waiting)] == ["succeeded", "queued"]


def test_an_admin_acts_on_any_job_and_events_name_who_did(shared, tmp_path):
    job_id = shared.submit(job_for({"fedavg": {"rounds": 10**6}}, 1))
    shared.reach(job_id, 1)
    shared.boss.pause(job_id)
    assert shared.boss.download(job_id, tmp_path).owner == "me"
    shared.client.resume(job_id)
    shared.boss.cancel(job_id)
    acts = [(entry.kind, entry.actor) for entry in shared.client.log(job_id) if entry.actor]
    assert acts[0][1] == "me"
    assert acts[1:] == [("paused", "boss"), ("queued", "me"), ("cancelled", "boss")]
    command(shared, "admins/boss", "delete", job_id)
    with pytest.raises(regatta.CallFailed) as gone:
        shared.client.status(job_id)
    assert gone.value.code == "NOT_FOUND"


@pytest.mark.parametrize("verb", ["drain", "evict"])
def test_only_an_admin_sends_a_worker_away(shared, verb):
    shared.start_thread(id=f"t-{verb}", name="spare")
    _, thread = shared.threads[-1]
    until(lambda: f"t-{verb}" in shared.workers(), "the worker")
    assert "needs an admin's" in command(shared, "users/me", verb, f"t-{verb}", code=1)
    assert thread.is_alive()
    command(shared, "admins/boss", verb, f"t-{verb}")
    until(lambda: not thread.is_alive(), "it to return")


def test_a_request_id_counts_for_one_user_and_one_content(shared):
    def submit_all():
        tries = [(shared.client, 1), (shared.client, 2), (shared.other, 1)]
        return [client.submit(WAITING | {"seed": s}, request_id="same") for client, s in tries]

    ids = submit_all()
    assert len(set(ids)) == 3 and submit_all() == ids
    assert [shared.status(job_id)["owner"] for job_id in ids] == ["me", "me", "other"]
