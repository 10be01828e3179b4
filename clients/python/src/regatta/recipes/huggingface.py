"""Fine-tunes a causal language model of transformers, whole or with LoRA.

A worker starts it for `model.huggingface`. Under a launcher it is `-m regatta.recipes.huggingface`.
"""

import sys

import regatta
from regatta._extras import missing_extra
from regatta._loop.errors import Unfit


def main() -> None:
    if missing := missing_extra("huggingface", "torch", "transformers", "datasets", "peft"):
        raise Unfit(f"model.huggingface: {missing}")
    from regatta.recipes._fine_tuning import fine_tune

    run = regatta.init()
    if not run._session.job.model.HasField("huggingface"):
        raise Unfit("REGATTA_JOB must name a job with model.huggingface.")
    fine_tune(run)


if __name__ == "__main__":
    try:
        main()
    except Unfit as error:
        sys.exit(f"error: {error}")
