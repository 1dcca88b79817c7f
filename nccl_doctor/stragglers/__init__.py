"""Names the ranks that slow a job, from the heartbeats' summaries of their steps. See docs/stragglers.md.

Everything here is a pure function of what it is given, and only durations are compared.
"""
