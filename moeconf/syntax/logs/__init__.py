"""The text of a job's log. It knows launchers and Python, but no trainer and no Megatron."""
