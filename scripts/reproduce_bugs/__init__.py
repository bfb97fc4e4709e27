"""Run one training step of a small model under a release of Megatron, over gloo on the CPU.

Each job is compared with the same model and batch on one rank. docs/known-bugs.md has the command.
"""
