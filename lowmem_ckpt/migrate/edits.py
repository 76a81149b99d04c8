"""Changes to a text by offset, and what to tell the user of them. All else stays as it is."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

# "error": the file cannot be read or written. "todo": it needs an edit that only its author can
# make. "note": it may need one.
Kind = Literal["error", "todo", "note"]


Span = tuple[int, int]

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_LINE_END = re.compile(r"\r\n?|\n")
_SEPARATOR = re.compile(r"(?:[\s\\]|#[^\r\n]*[\r\n])*([,;])")
_CLOSER = re.compile(r"\s*(?:,\s*)?(?=[)\]}])")
_BLANKS = re.compile(r"[ \t]*")


@dataclass(frozen=True, order=True)
class Finding:
    line: int
    kind: Kind
    message: str


class UnreadableError(Exception):
    """A file that has to stay as it is."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.finding = Finding(line, "error", message)


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, this does not split at form feeds and the like."""
    return _LINE.findall(text)


class Edits:
    def __init__(self, text: str) -> None:
        self.text = text
        self.lines = split_lines(text)
        self.line_starts = [0, *itertools.accumulate(map(len, self.lines))]
        self.findings: set[Finding] = set()
        self._deleted: set[int] = set()
        self._protected: set[int] = set()
        self._inserted: defaultdict[int, str] = defaultdict(str)

    def line_of(self, offset: int) -> int:
        return min(bisect.bisect_right(self.line_starts, offset), len(self.lines))

    def report(self, offset: int, kind: Kind, message: str) -> None:
        self.findings.add(Finding(self.line_of(offset), kind, message))

    def protect_comment(self, start: int, end: int) -> None:
        """Let a comment, and the line end after it, survive inside what is deleted."""
        line_end = _LINE_END.match(self.text, end)
        self._protected.update(
            range(self._blanks_before(start), line_end.end() if line_end else end)
        )

    def delete(self, start: int, end: int) -> None:
        self._deleted.update(set(range(start, end)) - self._protected)

    def is_deleted(self, offset: int) -> bool:
        return offset in self._deleted

    def insert(self, offset: int, text: str) -> None:
        self._inserted[offset] += text

    def replace(self, span: Span, text: str) -> None:
        self.delete(*span)
        self.insert(span[0], text)

    def add_lines(self, after: int, indent_like: int, lines: Sequence[str]) -> None:
        """Add lines below the one that holds the offset `after`."""
        number = self.line_of(after)
        model = self.lines[self.line_of(indent_like) - 1]
        indent = model[: len(model) - len(model.lstrip(" \t"))]
        own_end = _LINE_END.search(self.lines[number - 1])
        offset = self.line_starts[number - 1] + own_end.start() if own_end else len(self.text)
        found = own_end or _LINE_END.search(self.text)
        line_end = found[0] if found else "\n"
        self.insert(offset, "".join(line_end + indent + line for line in lines))

    def remove_items(
        self, items: Sequence[Span], removed: Collection[int], *, is_tuple: bool = False
    ) -> None:
        """Remove some of the items that commas or semicolons separate, by their indexes."""
        if not removed:
            return
        kept = [index for index in range(len(items)) if index not in removed]
        if not kept and self._empty_brackets(items[0][0], items[-1][1]):
            return
        if kept and kept[-1] < len(items) - 1 and not _SEPARATOR.match(self.text, items[-1][1]):
            start, end = items[kept[-1]][1], items[-1][1]
            if "#" not in self.text[start:end]:
                self.replace((start, end), "," if is_tuple and len(kept) == 1 else "")
                removed = [index for index in removed if index < kept[-1]]
        for index in sorted(removed):
            self._remove_item(*items[index])

    def _empty_brackets(self, start: int, end: int) -> bool:
        inside = len(self.text[:start].rstrip())
        opening_line = self.text[self.line_starts[self.line_of(inside - 1) - 1] : inside]
        closer = _CLOSER.match(self.text, end)
        if not closer or not opening_line.endswith(("(", "[", "{")):
            return False
        if "#" in opening_line + self.text[inside:end]:
            return False
        self.delete(inside, closer.end())
        return True

    def _remove_item(self, start: int, end: int) -> None:
        if separator := _SEPARATOR.match(self.text, end):
            if "#" in separator[0]:
                self.delete(*separator.span(1))
            else:
                end = separator.end()
        after = self._blanks_after(end)
        before = self._blanks_before(start)
        starts_line = before == 0 or self.text[before - 1] in "\r\n"
        ends_line = after == len(self.text) or self.text[after] in "#\r\n)]}"
        if ends_line and not starts_line:
            self.delete(before, end)
        else:
            self.delete(start, end)
            # What comes next, be it a comment from inside the item, takes the item's place.
            while start in self._deleted or self.text[start : start + 1] in (" ", "\t"):
                self._deleted.add(start)
                start += 1

    def _blanks_before(self, offset: int) -> int:
        while offset and self.text[offset - 1] in " \t":
            offset -= 1
        return offset

    def _blanks_after(self, offset: int) -> int:
        blanks = _BLANKS.match(self.text, offset)
        return blanks.end() if blanks else offset

    def result(self) -> str:
        text = "".join(self._new_lines())
        if text != self.text and not self.text.endswith(("\r", "\n")):
            # The last line may have gone, and the file still gets no final line end.
            text = text.removesuffix("\n").removesuffix("\r")
        return text

    def findings_in_result(self) -> list[Finding]:
        """The findings, with the line numbers of the new text."""
        counts = (len(_LINE_END.findall(line)) for line in self._new_lines())
        above = [0, *itertools.accumulate(counts)]
        return sorted(Finding(above[f.line - 1] + 1, f.kind, f.message) for f in self.findings)

    def _new_lines(self) -> list[str]:
        """One entry for each old line. Lines that deletions have joined stand in the first."""
        touched = {self.line_of(offset) for offset in (*self._deleted, *self._inserted)}
        lines = list(self.lines)
        for number in sorted(touched, reverse=True):
            start, end = self.line_starts[number - 1 : number + 1]
            line = "".join(
                self._inserted.get(at, "") + ("" if at in self._deleted else self.text[at])
                for at in range(start, end)
            )
            if end == len(self.text):
                line += self._inserted.get(end, "")
            elif end - 1 in self._deleted:
                line, lines[number] = line + lines[number], ""
            is_emptied = not line.strip() and start - 1 not in self._deleted
            lines[number - 1] = "" if is_emptied else line
        return lines
