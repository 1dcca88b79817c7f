"""Readers: each turns one format of evidence into Jobs."""
