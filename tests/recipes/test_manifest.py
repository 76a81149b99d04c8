import json

import numpy as np
import pytest
import soundfile

from recipes.wav2vec2_ctc.manifest import ManifestError, Utterance, read_manifest

CSV = 'ID,wav,start,stop,wrd\nu1,$data_root/a.wav,800,4000,"café, $5 {noise}"\n'
ENTRY = {
    "wav": {"file": "{data_root}/a.wav", "start": 800, "stop": 4000},
    "wrd": "café, $5 {noise}",
}
JSON = json.dumps({"u1": ENTRY}, indent=1, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(8000), 8000)

    def read(name, text, encoding="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_manifest(tmp_path / name, data_root=tmp_path, **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "name, text",
    [
        ("m.json", JSON),
        ("m.csv", CSV),
        ("m.CSV", CSV.replace("\n", "\r\n")),
        ("m.csv", f"\n{CSV},,,,\n\n"),
        ("m.csv", "id; Wav; Start; Stop; Wrd\nu1; $data_root/a.wav; 800.0; 4000; café, $5 {noise}"),
    ],
    ids=["json", "csv", "crlf", "empty rows", "semicolons and capitals"],
)
def test_forms_of_one_manifest(read, tmp_path, name, text, encoding):
    expected = Utterance(tmp_path / "a.wav", 800, 4000, "café, $5 {noise}")
    assert read(name, text, encoding) == {"u1": expected}


@pytest.mark.parametrize(
    "segment, unit, expected",
    [
        (",", "samples", (0, 8000)),
        ("800,", "samples", (800, 8000)),
        ("800,800", "samples", (800, 8000)),
        ("0.1,0.5", "seconds", (800, 4000)),
        ("0.1,1.005", "seconds", (800, 8000)),
    ],
)
def test_segments(read, segment, unit, expected):
    utterance = read("m.csv", CSV.replace("800,4000", segment), segment_unit=unit)["u1"]
    assert (utterance.start, utterance.stop) == expected


def test_other_columns(read):
    text = "ID,path,words\nu1,$data_root/a.wav,hello\n"
    assert read("m.csv", text, audio_column="path", text_column="words")["u1"].text == "hello"


BAD_MANIFESTS = [
    ("m.txt", CSV, "must end in .json or .csv"),
    ("m.json", JSON[:-1], "not valid JSON.*line"),
    ("m.json", json.dumps([ENTRY]), "must map IDs to entries"),
    ("m.json", "{}", "no entries"),
    ("m.json", '{"u1": {}, "u1": {}}', '"u1" appears 2 times'),
    ("m.json", json.dumps({"u1": {**ENTRY, "wrd": None}}), "u1.*must hold a transcript"),
    ("m.json", json.dumps({"u1": {**ENTRY, "wav": ["a", "b"]}}), "u1.*path of one file"),
    ("m.csv", CSV.replace("ID", "name"), '"ID" among them'),
    ("m.csv", CSV + CSV.splitlines()[1], '"u1" appears 2 times'),
    ("m.csv", CSV.replace('"', ""), "u1.*needs double quotes"),
    ("m.csv", CSV.replace("wrd", "words"), "u1.*--text_column to one of: wav, start, stop, words"),
    ("m.csv", CSV.replace("a.wav", "b.wav"), "u1.*no file .*b.wav.*--data_root"),
    ("m.csv", CSV.replace("a.wav", "m.csv"), "u1.*Error opening"),
    ("m.csv", CSV.replace("800,4000", "0.1,0.5"), "u1.*--segment_unit seconds"),
    ("m.csv", CSV.replace("800,4000", "0,1"), "u1.*last less than.*--segment_unit"),
    ("m.csv", CSV.replace("4000", "9000"), "u1.*not a range.*has 8000"),
    ("m.csv", CSV.replace("4000", "400"), "u1.*not a range"),
    ("m.csv", CSV.replace("800", "-1"), "u1.*start is '-1'"),
]


@pytest.mark.parametrize("name, text, cause", BAD_MANIFESTS, ids=[c[2] for c in BAD_MANIFESTS])
def test_errors_name_the_file_and_the_cause(read, name, text, cause):
    with pytest.raises(ManifestError, match=f"{name}.*{cause}"):
        read(name, text)


def test_legacy_encoding_is_not_guessed(read):
    with pytest.raises(ManifestError, match="line 2 is not UTF-8"):
        read("m.csv", CSV, "cp1252")


def test_missing_manifest(tmp_path):
    with pytest.raises(ManifestError, match=r"absent\.json: No such file"):
        read_manifest(tmp_path / "absent.json")
