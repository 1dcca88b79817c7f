"""The verdict as verdict.json holds it."""

import msgspec

from ..model import Verdict


def render(verdict: Verdict) -> str:
    return msgspec.json.format(msgspec.json.encode(verdict), indent=2).decode()
