"""Grouped GEMMs in plain Triton: any GPU from Ampere on, any dtype, shape and strides."""
