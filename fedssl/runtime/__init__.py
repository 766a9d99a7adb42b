"""What every other part stands on: devices, ranks, seeding, schedules, files and text."""
