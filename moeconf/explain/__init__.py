"""What a config means: its ranks, stages, parameters and memory.

The launch rules and `moeconf explain` share this arithmetic. A function that cannot work its
answer out raises `Unknown`.
"""
