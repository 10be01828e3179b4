"""`regatta track`: a job's settings and figures, in the tools that teams compare runs in."""
