"""What the trainers' packages share."""
