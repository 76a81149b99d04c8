"""Text as editors save it. Windows' own tools write UTF-16, and say so by a mark at the start."""

import codecs

_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def has_mark(start: bytes | bytearray) -> bool:
    return start.startswith((codecs.BOM_UTF8, *_UTF_16))


def encoding_of(data: bytes | bytearray) -> str:
    """This encoding keeps a mark as a character, so that the text gives the same bytes again."""
    return _UTF_16.get(bytes(data[:2]), "utf-8")


def decode(data: bytes | bytearray) -> str:
    return data.decode(encoding_of(data)).removeprefix("\ufeff")
