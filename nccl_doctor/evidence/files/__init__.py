"""Finds the files behind the paths given, inside archives too, without writing anything to disk."""
