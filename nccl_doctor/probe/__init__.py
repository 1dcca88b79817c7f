"""Runs inside the job's processes: standard library only, Python 3.9 and later.

The launcher copies this package into the run directory under another name, so its imports are relative.
"""
