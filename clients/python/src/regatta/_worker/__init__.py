"""A worker for external models: `api` is its face, `supervisor` and `trainer` its halves."""
