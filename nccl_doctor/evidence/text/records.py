"""Reads the evidence that `run` prints on a node which shares no directory with the others."""

from ... import packets
from .facts import Printed
from .prefixes import Line
from .reader import Reader


class Records(Reader):
    KEYWORDS = (packets.MARK,)

    def feed(self, line: Line) -> None:
        if packets.MARK in line.text:
            for packet in packets.find(line.text):
                self.sink.add(line, Printed(packet), once=True)
