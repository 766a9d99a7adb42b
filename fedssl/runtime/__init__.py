"""Helpers that every other package uses: devices, processes, seeds, schedules, files and text."""
