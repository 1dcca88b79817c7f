"""Renders a Verdict, one module per format."""
