"""Convert between transcripts and the character tokens of a CTC model."""

import unicodedata
from collections.abc import Iterable

TYPOGRAPHIC_APOSTROPHE = "\N{RIGHT SINGLE QUOTATION MARK}"


class Vocabulary:
    def __init__(self, indices: dict[str, int], *, blank: str, unknown: str, space: str) -> None:
        self.blank_index = indices[blank]
        self._unknown_index = indices[unknown]
        self._indices = {token: index for token, index in indices.items() if len(token) == 1}
        self._indices[" "] = self._indices.pop(space)
        self._characters = {index: character for character, index in self._indices.items()}

    def words(self, transcript: str) -> list[str]:
        """Split a transcript into words, spelled as the model would spell them."""
        text = unicodedata.normalize("NFC", transcript).replace(TYPOGRAPHIC_APOSTROPHE, "'")
        return "".join(map(self._respell, text)).split()

    def unknown_characters(self, words: list[str]) -> set[str]:
        return set("".join(words)) - self._indices.keys()

    def encode(self, words: list[str]) -> list[int]:
        text = "".join(f"{word} " for word in words)  # The model ends the last word too.
        return [self._indices.get(character, self._unknown_index) for character in text]

    def decode(self, tokens: Iterable[int]) -> list[str]:
        return "".join(self._characters.get(token, "") for token in tokens).split()

    def _respell(self, character: str) -> str:
        unaccented = unicodedata.normalize("NFD", character)[0]
        for letter in (character, unaccented):
            for spelling in (letter, letter.upper(), letter.lower()):
                if all(part in self._indices for part in spelling):
                    return spelling
        is_punctuation = unicodedata.category(character).startswith("P")
        return " " if is_punctuation else character
