"""Local training, uniform averaging and trust: distilgpt2 on four clients' AG News text.

Clients 0 and 1 have sports, 2 has business, and 3 has world news with each word's letters shuffled.
"""

import argparse
import csv
import random
import statistics
import subprocess
from pathlib import Path

from bench.common import SHARED_DATA, fresh_cluster, wait_quietly
from tools.cluster import Cluster, Json
from tools.processes import BIN

MODEL = "distilbert/distilgpt2"
TOPICS = ["2", "2", "3", "1"]
CORRUPTED = 3
ARTICLES = 300
RULES: dict[str, Json] = {
    "local": {"local": {}},
    "uniform": {"uniform": {}},
    "trust at 1": {"validation": {"batches": 2}, "temperature": 1},
    "trust": {"validation": {"batches": 2}},
}


def make_tokens(cluster: Cluster, source: Path, seed: int) -> None:
    chance = random.Random(seed)
    with source.open(newline="") as file:
        rows = list(csv.reader(file))
    chance.shuffle(rows)
    by_topic = {topic: iter([" ".join(r[1:]) for r in rows if r[0] == topic]) for topic in TOPICS}
    table = cluster.folder / "clients.csv"
    with table.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["client", "text"])
        for client, topic in enumerate(TOPICS):
            for _ in range(ARTICLES):
                words = next(by_topic[topic]).split()
                if client == CORRUPTED:
                    words = ["".join(chance.sample(word, len(word))) for word in words]
                writer.writerow([client, " ".join(words)])
    flags = ["--model", MODEL, "--by=client", "--test=0.2", f"--out={cluster.folder / 'tokens'}"]
    subprocess.run([BIN / "worker", "tokenize", table, *flags], check=True, capture_output=True)


def job_for(rule: Json, options: argparse.Namespace) -> Json:
    return {
        "seed": options.seed,
        "model": {"gpt2": {}, "pretrained": {"hub": MODEL}, "lora": {}},
        "data": {"tokens": {"path": "tokens"}, "sequence_length": 64, "partition": {"local": {}}},
        "optimizer": {"adamw": {"lr": 0.002, "betas": [0.9, 0.95]}, "schedule": {"cosine": {}}},
        "batch_size": 4,
        "strategy": {
            "personalized": {"rounds": options.rounds, "local_steps": options.steps, "trust": rule}
        },
        "workers": {"count": len(TOPICS)},
        "evaluation": {"every_rounds": 0, "max_batches": 12},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, default=SHARED_DATA / "ag_news/test.csv")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not options.csv.exists():
        parser.error("give AG News' test.csv with --csv")
    with fresh_cluster() as cluster:
        make_tokens(cluster, options.csv, options.seed)
        cluster.start_workers(len(TOPICS))
        print(
            f"{'':13}perplexity of clients 0 to 3      mean of 0 to 2  their trust in 3, by round"
        )
        for name, rule in RULES.items():
            results = wait_quietly(cluster, cluster.submit(job_for(rule, options)))
            scores = [client["perplexity"] for client in results.summary["eval"]["clients"]]
            given = [
                statistics.mean(row[CORRUPTED] for row in line["trust"][:CORRUPTED])
                for line in results.rounds
            ]
            print(
                f"{name:13}" + "".join(f"{score:<8.1f}" for score in scores),
                f" {statistics.mean(scores[:CORRUPTED]):<15.1f}",
                *(f"{weight:.3f}" for weight in given),
                flush=True,
            )
        print("the last trust matrix:")
        for row in results.summary["trust"]:
            print(*(f"{weight:.3f}" for weight in row))


if __name__ == "__main__":
    main()
