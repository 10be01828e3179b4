"""A round of secure aggregation, against Flower's SecAgg+."""

import statistics
from datetime import datetime

from bench.common import wait_quietly
from bench.versus.contest import OURS, Contest, Costs, figures, finish, install, scratch, script
from bench.versus.federated import between, idle_job
from bench.versus.flower_app import FLOWER, PYTHON
from bench.versus.loops import keep_ray_local
from tools.cluster import Json

PEER = "Flower's SecAgg+"
SITES, ROUNDS = 5, 6
HIDDEN, VALUES = [1412, 1412], 2_005_040
UPLOAD = "MB from each site"


def ours() -> Costs:
    job: Json = idle_job(HIDDEN, ROUNDS, SITES) | {"privacy": {"secure_aggregation": {}}}
    job["data"]["partition"] = {"local": {}}
    with scratch() as cluster:
        cluster.start_coordinator()
        cluster.start_workers(SITES, "--device=cpu", "--min-rows=0")
        lines = wait_quietly(cluster, cluster.submit(job)).rounds
    times = [datetime.fromisoformat(line["time"]).timestamp() for line in lines]
    return {"s": between(times), UPLOAD: lines[-1]["updates"][0]["bytes_sent"] / 1e6}


def theirs() -> Costs:
    with scratch() as cluster:
        keep_ray_local(cluster)
        server = finish(script(cluster, "flower_secagg", VALUES, SITES, ROUNDS, python=PYTHON))
        uploads = figures(server, "masked")
        if len(uploads) != SITES * ROUNDS:
            raise AssertionError(server.output())
        return {"s": between(figures(server, "stored")), UPLOAD: statistics.mean(uploads) / 1e6}


def masked_round() -> Contest:
    install(PYTHON, FLOWER)
    return Contest(
        "a masked round of 2 million parameters and 5 sites",
        {OURS: ours, PEER: theirs},
        [(PEER, "s", 3.0, OURS), (PEER, UPLOAD, 2.0, OURS)],
    )
