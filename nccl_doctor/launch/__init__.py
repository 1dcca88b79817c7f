"""Starts the job, watches it, and ends it."""
