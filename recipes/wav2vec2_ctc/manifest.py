"""Read a SpeechBrain manifest, JSON or CSV, and check it against its audio files.

SpeechBrain's own readers fail on a byte-order mark, and on "$" or "{" in a transcript. They also
leave a wrong path to be found in the middle of an epoch.
"""

import csv
import io
import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import soundfile

from lowmem_ckpt import text_files

SHORTEST_SECONDS = 0.025  # wav2vec2 makes no frame from less.
ROUNDING_SECONDS = 0.01  # A rounded stop time can lie this far past the end of the file.


class ManifestError(ValueError):
    """A manifest cannot be used. The message names the file and the entry."""


@dataclass(frozen=True)
class Utterance:
    """A transcribed stretch of an audio file. `start` and `stop` count the file's samples."""

    path: Path
    start: int
    stop: int
    text: str


def read_manifest(
    path: str | Path,
    *,
    data_root: str | Path = ".",
    audio_column: str = "wav",
    text_column: str = "wrd",
    segment_unit: str = "samples",
) -> dict[str, Utterance]:
    """Return the utterances by ID, or raise `ManifestError`."""
    if segment_unit not in ("samples", "seconds"):
        raise ManifestError(f"`segment_unit` must be samples or seconds, not {segment_unit!r}.")
    try:
        entries = _read_entries(Path(path))
    except (OSError, ValueError, csv.Error) as error:
        raise ManifestError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if not entries:
        raise ManifestError(f"{path}: it has no entries.")

    utterances = {}
    for name, entry in entries.items():
        try:
            audio = _field(entry, audio_column, "audio_column")
            text = _field(entry, text_column, "text_column")
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f'"{text_column}" must hold a transcript, not {text!r}.')
            # JSON nests a segment as {"file", "start", "stop"}. CSV has columns for it.
            file, segment = (
                (audio.get("file"), audio) if isinstance(audio, dict) else (audio, entry)
            )
            audio_path = _find_audio(file, data_root)
            start, stop = _sample_range(audio_path, segment, segment_unit)
        except (OSError, ValueError, soundfile.SoundFileError) as error:
            raise ManifestError(f'{path}, entry "{name}": {error}') from None
        utterances[name] = Utterance(audio_path, start, stop, " ".join(text.split()))
    return utterances


def _read_entries(path: Path) -> dict[str, dict[str, Any]]:
    parse = {".json": _parse_json, ".csv": _parse_csv}.get(path.suffix.lower())
    if parse is None:
        raise ValueError("a manifest's name must end in .json or .csv.")
    return parse(_decode(path.read_bytes()))


def _decode(data: bytes) -> str:
    try:
        return text_files.decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None


def _parse_json(text: str) -> dict[str, dict[str, Any]]:
    try:
        entries = json.loads(text, object_pairs_hook=_dict_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON. {error}") from None
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        raise ValueError('it must map IDs to entries, as in {"utt1": {"wav": ..., "wrd": ...}}.')
    return entries


def _parse_csv(text: str) -> dict[str, dict[str, Any]]:
    text = text.lstrip()
    # Spreadsheets save with semicolons where the comma is the decimal sign.
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    header = [name.strip() for name in next(reader, [])]
    id_column = next((name for name in header if name.upper() == "ID"), None)
    if id_column is None:
        raise ValueError(f'its first line must name the columns, "ID" among them, but is {header}.')

    entries = []
    for row in reader:
        cells = [cell.strip() for cell in row]
        if not any(cells):
            continue
        if len(cells) != len(header):
            raise ValueError(
                f"the row that starts with {cells[0]!r} has {len(cells)} fields, and the header "
                f"{len(header)}. A field that contains {delimiter!r} needs double quotes."
            )
        entry = _dict_without_repeats([pair for pair in zip(header, cells, strict=True) if pair[0]])
        entries.append((entry.pop(id_column), entry))
    return _dict_without_repeats(entries)


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(name, count)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f'"{name}" appears {count} times. IDs and column names must be unique.')
    return result


def _lookup(entry: dict[str, Any], column: str) -> Any:
    """Ignores case, or columns named Start and Stop would silently select the whole file."""
    matches = (value for name, value in entry.items() if name.lower() == column.lower())
    return entry.get(column, next(matches, None))


def _field(entry: dict[str, Any], column: str, option: str) -> Any:
    value = _lookup(entry, column)
    if value is None and column not in entry:
        raise ValueError(f'it has no "{column}". Set --{option} to one of: {", ".join(entry)}.')
    return value


def _find_audio(file: object, data_root: str | Path) -> Path:
    if not isinstance(file, str) or not file:
        raise ValueError(f"its audio must be the path of one file, not {file!r}.")
    for placeholder in ("${data_root}", "{data_root}", "$data_root"):
        file = file.replace(placeholder, str(data_root))
    path = Path(file.strip()).expanduser()
    if not path.is_file():
        raise ValueError(f"there is no file {path}. Check the path, and --data_root ({data_root}).")
    return path


def _sample_range(path: Path, segment: dict[str, Any], unit: str) -> tuple[int, int]:
    info = soundfile.info(path)
    start = _sample_index(segment, "start", unit, info.samplerate)
    stop = _sample_index(segment, "stop", unit, info.samplerate)
    if stop is None or stop == start:  # SpeechBrain's way to say "to the end".
        stop = info.frames
    start = start or 0

    if not start <= stop <= info.frames + ROUNDING_SECONDS * info.samplerate:
        raise ValueError(
            f"samples {start} to {stop} are not a range in {path}, which has {info.frames}. "
            f"Check start, stop and --segment_unit ({unit})."
        )
    stop = min(stop, info.frames)
    if stop - start < SHORTEST_SECONDS * info.samplerate:
        raise ValueError(
            f"samples {start} to {stop} of {path} last less than {SHORTEST_SECONDS} s. "
            f"Check the file, start, stop and --segment_unit ({unit})."
        )
    return start, stop


def _sample_index(segment: dict[str, Any], column: str, unit: str, sample_rate: int) -> int | None:
    value = _lookup(segment, column)
    if value in (None, ""):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(
            f"{column} is {value!r}. It must be a number of {unit}, 0 or more, with no comma or "
            "space in it."
        )
    if unit == "seconds":
        return round(number * sample_rate)
    if not number.is_integer():
        raise ValueError(
            f"{column} is {value!r}, no whole number of samples. For times, set "
            "--segment_unit seconds."
        )
    return int(number)
