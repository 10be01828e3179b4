"""A training loop's side of a job. The engine, in the host's process, makes every decision."""
