"""Write a JSON manifest of the ten transcribed utterances in Debian's pocketsphinx-testdata."""

import argparse
import json
import re
from pathlib import Path

import soundfile

DEBIAN_FOLDER = Path("/usr/share/pocketsphinx/test/data")
TRANSCRIPTIONS = ("librivox/transcription", "cards/cards.transcription")
TRANSCRIPTION_LINE = re.compile(r"<s>(.*)</s>\s*\((.*)\)")


def list_utterances(data_root: Path) -> dict[str, dict[str, object]]:
    entries = {}
    for transcription in map(Path, TRANSCRIPTIONS):
        corpus = transcription.parent.name
        lines = (data_root / transcription).read_text(encoding="utf-8")
        for text, name in TRANSCRIPTION_LINE.findall(lines):
            audio = f"{corpus}/{name}.wav"
            entries[f"{corpus}-{name}"] = {
                "wav": "{data_root}/" + audio,
                "duration": soundfile.info(data_root / audio).duration,
                "wrd": text.strip(),
            }
    return entries


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="the JSON file to write")
    parser.add_argument("--data_root", type=Path, default=DEBIAN_FOLDER)
    args = parser.parse_args()
    for name in TRANSCRIPTIONS:
        if not (args.data_root / name).is_file():
            parser.error(
                f"there is no {args.data_root / name}. "
                "Run `apt install pocketsphinx-testdata`, or set --data_root."
            )

    utterances = list_utterances(args.data_root)
    args.manifest.parent.mkdir(parents=True, exist_ok=True)
    args.manifest.write_text(json.dumps(utterances, indent=2) + "\n", encoding="utf-8")
    print(f"Wrote {len(utterances)} utterances. Train with --data_root {args.data_root}")
