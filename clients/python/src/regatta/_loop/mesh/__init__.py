"""A script's side of a mesh: its process group, its gradients, its shards and its state."""
