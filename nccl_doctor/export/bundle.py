"""Writes a bundle: one archive for a bug report, with the parsed evidence, the cited source lines and the reports."""

import gzip
import io
import tarfile
import time
import zipfile
from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import NamedTuple

from ..diagnosis import Examined, choose, examine_attempt
from ..errors import DoctorError
from ..evidence import bundles
from ..evidence.bundles import Carried, Held
from ..evidence.excerpts import Excerpts
from ..evidence.load import Candidate, Gathered
from ..model import Frame, Position, Site, Verdict
from ..model.rebuild import Rebuilder
from ..node.redact import masked
from ..report import as_json, page, text
from ..views import Survey
from ..views.rank_details import last_lines
from .aliases import Aliases

MAX_SOURCE_EXCERPTS, MAX_LOG_EXCERPTS = 64, 16


class Archive(NamedTuple):
    data: bytes
    verdict: Verdict
    replaced: dict[str, str]


def archive(gathered: Gathered, as_zip: bool, anonymous: bool = False, also: Iterable[str] = ()) -> Archive:
    """Builds the bundle in memory. With `anonymous`, names are replaced by aliases, as are the words in `also`."""
    attempts = Rebuilder(_masked)([_stored_attempt(gathered, candidate) for candidate in gathered.candidates])
    aliases = Aliases(attempts, gathered.found, also) if anonymous else None
    evidence = bundles.encode(*(aliases.apply(attempts, gathered.notes) if aliases else (attempts, gathered.notes)))
    # The reports are made from the encoded evidence, so they cannot hold a name that was removed from it.
    stored, notes = bundles.decode(evidence)
    candidates = [Candidate(held.name, partial(bundles.jobs_in, held), carried=held.carried) for held in stored]
    case = choose(gathered._replace(candidates=candidates, notes=notes))
    members = {
        "verdict.txt": text.render(case.verdict).plain.encode() + b"\n",
        "verdict.json": as_json.render(case.verdict).encode() + b"\n",
        "report.html": page.render(Survey(case.verdict, case.graph), case.excerpts).encode(errors="replace"),
        bundles.EVIDENCE: evidence,
    }
    members = {f"{bundles.FOLDER}/{name}": data for name, data in members.items()}
    return Archive((_zip if as_zip else _tar)(members), case.verdict, aliases.names if aliases else {})


def _masked(value: object, _: str) -> object:
    return masked(value) if isinstance(value, str) else value


def _stored_attempt(gathered: Gathered, candidate: Candidate) -> Held:
    found = examine_attempt(candidate)
    if isinstance(found, DoctorError):
        return Held(candidate.name, error=str(found))
    return Held(candidate.name, found.jobs, carried=_excerpts_to_include(found, gathered.excerpts(candidate)))


def _excerpts_to_include(found: Examined, excerpts: Excerpts) -> Carried:
    """The source lines and last log lines that the bundle's reader will need, since the files stay behind."""
    verdict, survey, carried = found.verdict, Survey(found.verdict, found.graph), Carried()
    cited: tuple[Site | Position, ...] = (*verdict.sites, *verdict.positions)
    frames = [Frame(at.file, at.line, "", source=at.source) for at in cited if at.file and at.line]
    frames += [frame for alike in survey.stacks.classes if (frame := alike.place)]
    for frame in islice(dict.fromkeys(frames), MAX_SOURCE_EXCERPTS):
        carried.sources[frame.file] = excerpts.source(frame) | carried.sources.get(frame.file, {})
    typical = (*survey.blamed[: MAX_LOG_EXCERPTS // 2], *(position.ranks[0] for position in survey.rows))
    for rank in islice(dict.fromkeys(typical), MAX_LOG_EXCERPTS):
        if lines := last_lines(found.graph, excerpts, rank):
            carried.logs[rank] = lines
    return carried


def _tar(members: dict[str, bytes]) -> bytes:
    """Makes a .tar.gz. Its entries carry no owner, so that the user's name stays out of it."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as packed:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(data), int(time.time())
            packed.addfile(entry, io.BytesIO(data))
    return gzip.compress(buffer.getvalue(), 6)


def _zip(members: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, data in members.items():
            packed.writestr(name, data)
    return buffer.getvalue()
