"""Releases of Megatron and of Megatron Bridge that train some jobs wrongly, without a word."""
