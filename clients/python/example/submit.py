"""Trains on two of worker.py's workers, and downloads the results into spirals/."""

import regatta

job = {
    "name": "spirals",
    "model": {"external": {"name": "spirals"}},
    "optimizer": {"adam": {"lr": 0.005}},
    "batch_size": 32,
    "strategy": {"fedavg": {"rounds": 6}},
    "workers": {"count": 2},
}

with regatta.Client() as client:
    job_id = client.submit(job)
    for status in client.watch(job_id):
        print(f"round {status.round} of {status.total_rounds} {status.waiting_for}")
    client.wait(job_id)  # Raises JobFailed, with the reason, unless it succeeded.
    print(f"accuracy {client.download(job_id, 'spirals').eval.accuracy:.1%}")
