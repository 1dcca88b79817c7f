"""Anonymizes a bundle. Each host name, user name and IP address is replaced by the same alias everywhere."""

import getpass
import ipaddress
import re
import socket
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ..evidence.bundles import Held
from ..evidence.files.walk import Found
from ..model.actors import Actor
from ..model.rebuild import Rebuilder

# The model's fields that name a host, and those that can hold any text from the job. Other fields hold only fixed words
# of nccl-doctor's, which must not be replaced.
_HOST_FIELDS = {"host", "peer", "hosts", "unanswering", "nameless", "address"}
_CODE_FIELDS = {"file", "source", "sources", "loop", "branches"}
_OTHER_FIELDS = _CODE_FIELDS | {"unheard", "message", "text", "notes", "error", "logs", ""}
_OTHER_FIELDS |= {"what", "locks", "label", "store_keys", "unjoined", "why", "summaries"}
_TEXT_FIELDS = _HOST_FIELDS | _OTHER_FIELDS
_HOME = re.compile(r"/(?:home\d*|homes|[Uu]sers?|u|scratch\d*)/(?:users/)?(?:[a-z]/)?([A-Za-z_][\w.-]*)")
_HOST_IN_LOG = re.compile(r"([A-Za-z][\w.-]*):\d+:\d+ \[|\bhost\s+: ([A-Za-z][\w.-]*)")
_ADDRESS = (
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)|(?<![\w:])(?:[0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F]{1,4}(?![\w:]|\.\d)"
)
# A host name with a domain, or one that spells an address (ip-10-1-2-3). Source code is not searched for these, because
# an attribute such as `self.net` looks the same.
_OTHER_HOST = re.compile(
    r"(?<![\w.-])(?:(?:[\w-]+\.)+(?:com|edu|org|net|gov|io|ai|cloud|internal|local|lan|cluster|(?:ac|co)\.[a-z]{2})"
    r"|ip(?:-\d{1,3}){4})(?![\w-]|\.\w|\()",
    re.IGNORECASE,
)
_PUBLIC_DOMAINS = ("pytorch.org", "nvidia.com", "github.com")
_NODE_LIST = re.compile(r"(?<![\w-])([A-Za-z][\w-]*)\[\d[\d,-]*\]")
_GENERIC_NAMES = {"", "localhost", "root", "user"}


class Aliases:
    def __init__(self, attempts: list[Held], found: Found, also: Iterable[str] = ()) -> None:
        texts: set[tuple[str, str]] = {("", held.name) for held in attempts}

        def note(value: Any, field: str) -> Any:
            if isinstance(value, str) and field in _TEXT_FIELDS:
                texts.add((field, value))
            return value

        Rebuilder(note)(attempts)
        hosts = {
            socket.gethostname(),
            *(host for field, text in texts for host in _hosts_in(field, text)),
        } - _GENERIC_NAMES
        users = {*_owners(found), *(user for _, text in texts for user in _HOME.findall(text))} - _GENERIC_NAMES
        self.names = _numbered("name", set(also) - {""}) | _numbered("user", users)
        short = _numbered("host", {host.partition(".")[0] for host in hosts})
        self.names |= short | {host: short[host.partition(".")[0]] for host in hosts}
        lists = (found for _, text in texts for found in _NODE_LIST.finditer(text))
        self.names |= {found[0]: "hosts" for found in lists if any(host.startswith(found[1]) for host in hosts)}
        self.names = {name.lower(): alias for name, alias in self.names.items()}
        # A name also matches inside a file name, as in rank0-gpu-a01.log.
        spelled = "|".join(map(re.escape, sorted(self.names, key=len, reverse=True)))
        self._pattern = re.compile(rf"{_ADDRESS}|(?<![A-Za-z0-9])(?:{spelled or '$^'})(?![A-Za-z0-9])", re.IGNORECASE)
        self._addresses = 0
        self._used: dict[str, str] = {}

    def apply(self, attempts: list[Held], notes: list[str]) -> tuple[list[Held], list[str]]:
        """Returns anonymized copies of the attempts and notes.

        Afterwards, `names` holds only the names that occurred.
        """
        rebuild = Rebuilder(self._change)
        changed = [replace(held, name=rebuild(held.name)) for held in rebuild(attempts, "attempts")], rebuild(notes)
        self.names = self._used
        return changed

    def _change(self, value: Any, field: str) -> Any:
        if isinstance(value, Actor):  # Other fields that are called `name` hold only fixed words.
            return replace(value, name=self._change(value.name, "label"))
        return self._pattern.sub(self._alias, value) if isinstance(value, str) and field in _TEXT_FIELDS else value

    def _alias(self, found: re.Match[str]) -> str:
        name = found[0].lower()
        if name not in self.names:
            try:
                address = ipaddress.ip_address(name)
            except ValueError:  # It only looked like an address, as a time of day or a version number can.
                return found[0]
            # A short IPv6 address is left alone, since it may be a Python slice or a C++ name.
            if address.is_loopback or address.is_unspecified or (address.version == 6 and name.count(":") < 3):
                return found[0]
            self._addresses += 1
            first = "198.18.0.0" if address.version == 4 else "2001:db8::"  # Both are set aside for tests and examples.
            self.names[name] = str(ipaddress.ip_address(first) + self._addresses)
        self._used[name] = self.names[name]
        return self.names[name]


def _numbered(prefix: str, names: set[str]) -> dict[str, str]:
    """Gives each name a numbered alias. The aliases sort in the same order as the names."""
    return {name: f"{prefix}{at:0{len(str(len(names)))}}" for at, name in enumerate(sorted(names), 1)}


def _hosts_in(field: str, text: str) -> Iterator[str]:
    named = re.fullmatch(r"([A-Za-z0-9][\w.-]*?)(?::\d+|<\d+>)?", text) if field in _HOST_FIELDS else None
    if named and not re.fullmatch(r"[\d.]+", named[1]):  # IP addresses get their aliases separately.
        yield named[1]
    if field not in _CODE_FIELDS:
        yield from (name for name in _OTHER_HOST.findall(text) if not name.endswith(_PUBLIC_DOMAINS))
    yield from (first or second for first, second in _HOST_IN_LOG.findall(text))


def _owners(found: Found) -> Iterator[str]:
    with suppress(OSError, KeyError):
        yield getpass.getuser()
    for path in (*(run.path for run in found.runs), *(path for path, _ in found.files[:64])):
        with suppress(OSError, KeyError, NotImplementedError):
            yield path.owner()
