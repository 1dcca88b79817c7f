"""The verdict as verdict.json holds it, and its JSON Schema."""

import msgspec

from ..model import Verdict

FIXED = ("schema", "kind", "confidence", "summary", "culprits", "suspects", "hosts", "cause", "sites")


def render(verdict: Verdict) -> str:
    return _format(verdict)


def schema() -> str:
    """As docs/verdict.schema.json holds it. Unknown fields are allowed, so that a later release can add some."""
    _, parts = msgspec.json.schema_components([Verdict], ref_template="#/$defs/{name}")
    verdict = parts.pop("Verdict")
    verdict["required"] = FIXED
    fields = verdict["properties"]
    fields["schema"]["const"] = fields["schema"]["default"]
    for name in FIXED:
        fields[name].pop("default", None)
    return _format({"$schema": "https://json-schema.org/draft/2020-12/schema", **verdict, "$defs": parts})


def _format(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
