"""Regatta beside its peers. bench/peers.py runs these."""
