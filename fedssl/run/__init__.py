"""A run: its folder, resuming, signals, logging and report."""
