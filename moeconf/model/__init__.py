"""What a config means: its dtype, ranks, stages, parameters, memory and backend.

Rules, `moeconf explain` and the layer share this arithmetic. A function that cannot work its answer
out raises `Unknown`.
"""
