"""Measure the memory of a trainer's own loss and log-probability functions.

A trainer's module has one function, `cases(checkout, megatron)`, which imports them and yields a
`Case` for each way in which a job runs them. Nothing here imports moeconf.
"""
