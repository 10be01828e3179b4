"""`balanced` against `strided` on four workers of unequal speed: the cnn on MNIST."""

import argparse

from bench.common import DATA_DIR, committed_per_second, fresh_cluster, mnist_job, wait_quietly

DUTY_CYCLES = [0.05, 0.1, 0.25, 0.5]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with fresh_cluster() as cluster:
        for index, duty in enumerate(DUTY_CYCLES):
            cluster.start_worker(f"w{index}", f"--duty-cycle={duty}", data=DATA_DIR)
        strided, balanced = (
            wait_quietly(cluster, cluster.submit(mnist_job("cnn", partition, rounds)))
            for partition in ("strided", "balanced")
        )
    # Each worker's speed over all the strided rounds, without its waits for the others.
    seconds = strided.summary["train_seconds"]
    speeds = [w["samples"] / (seconds - w["idle_seconds"]) for w in strided.summary["workers"]]
    print(" + ".join(f"{speed:.0f}" for speed in speeds), f"= {sum(speeds):.0f} samples/s alone")
    for name, results in (("strided", strided), ("balanced", balanced)):
        results.check_ledger(60000)
        speed = committed_per_second(results)
        print(
            f"{name:9}{speed:6.0f} samples/s, {speed / sum(speeds):.1%} of the sum,",
            f"accuracy {results.summary['eval']['accuracy']:.2%}",
        )
    ratio = committed_per_second(balanced) / committed_per_second(strided)
    print(
        f"balanced is {ratio:.2f}x strided (targets: 90% of the sum, accuracy within half a point)"
    )


if __name__ == "__main__":
    main()
