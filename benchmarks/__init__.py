"""Figures for docs/testing.md. `make bench` runs them all."""
