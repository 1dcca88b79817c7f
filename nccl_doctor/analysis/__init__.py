"""From a Job to a Verdict, with no I/O.

ledger pairs operations across ranks; completion works out which are unfinished; holds, which of them a rank
waits for; graph follows that waiting to its roots; blame picks a side where ranks disagree.
"""

from .graph import Graph
from .verdict import assess, assess_all, examine

__all__ = ["Graph", "assess", "assess_all", "examine"]
