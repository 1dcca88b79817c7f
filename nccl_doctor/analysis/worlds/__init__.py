"""Makes one Job of the worlds that run together, so that one wait-for graph spans them.

`together` chooses the worlds, `meetings` finds the members of the groups that they made by hand, and `join` numbers
their ranks through. The rules see only those numbers, and `numbering` turns them back for the verdict.
"""
