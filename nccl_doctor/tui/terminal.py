"""Whether the TUI can open here."""

import os
import sys


def claim() -> bool:
    """Textual reads stdin and draws on stderr. Either may have been redirected, as when the evidence is piped in."""
    if sys.stdout is None or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return False
    if not os.isatty(0):
        try:
            os.dup2(os.open("/dev/tty", os.O_RDWR), 0)
        except OSError:
            return False
    if not os.isatty(2):
        os.dup2(1, 2)
    return True
