"""Hydra's `defaults:` lists and overrides, and the tree that they make."""
