"""What a `Reading` is, and the readers of the formats that belong to no trainer.

A reader translates a file into jobs, and judges nothing.
"""
