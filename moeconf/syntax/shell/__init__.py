"""Shell scripts and pasted commands, which are read and never run. script.py is the way in."""
