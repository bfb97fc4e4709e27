"""The config classes: their fields, type checks and derived values."""
