"""Starts the job, watches it, and ends it. Also attaches to one that was started without us, and checks the machine."""
