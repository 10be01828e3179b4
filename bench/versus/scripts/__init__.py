"""The peers' programs, as their users would write them. Each runs as a process of its own."""
