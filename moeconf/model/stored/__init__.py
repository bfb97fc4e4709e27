"""What a job's checkpoint holds: its weights by name and shape, and its optimizer's buffers."""
