"""How the code runs: threads, forks, tuning for each device, helpers for traced code, and warnings."""
