"""What to change: advice for a job that does not fit, and the search for layouts."""
