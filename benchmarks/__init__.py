"""Figures for docs/benchmarks.md. `make bench` runs them all."""
