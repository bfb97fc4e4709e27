"""Activation memory: recomputation and offloading."""
