"""Rules that compare a job with the checkpoint that it loads."""
