"""The scripts that train a job's `model.flower` and `model.huggingface`."""
