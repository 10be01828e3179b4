"""The PyTorch modules that `regatta.load` makes of a job's results."""
