"""Following an endless mesh job."""

SLOW = "--duty-cycle=0.2"
OFTEN = {"interval": "0.5s"}


def trained_by(status):
    return {worker["id"]: worker["samples"] for worker in status["workers"]}


def see_train(cluster, job_id, *names):
    before = trained_by(cluster.status(job_id))
    return cluster.until(
        job_id, lambda s: all(trained_by(s).get(name, 0) > before.get(name, 0) for name in names)
    )


def stop(cluster, job_id):
    """Checks the ledger of all that has been trained so far."""
    reached = cluster.status(job_id)["round"]
    cluster.until(job_id, lambda status: status["checkpoint_round"] >= reached)
    cluster.cli("cancel", job_id)
    results = cluster.download(job_id)
    results.check_stream()
    return results
