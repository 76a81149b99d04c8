"""One run, from its first epoch to `from_hparams`. Only commands move or delete its checkpoints."""

import json
import re
import shlex
from pathlib import Path

import torch

from tests.week.terminal import Terminal

TRAIN = "python train.py train.yaml --device cpu --noprogressbar --nonfinite_patience 99"
CLASSIFY = """
import torch
try:
    from speechbrain.inference import EncoderClassifier
except ImportError:
    from speechbrain.pretrained import EncoderClassifier

classifier = EncoderClassifier.from_hparams("release")
scores, _, _, labels = classifier.classify_batch(torch.load("../recipe/tested.pt")["signals"])
torch.save({"scores": scores, "labels": labels}, "classified.pt")
"""


def test_a_diverged_run_is_rolled_back_finished_averaged_and_exported(tmp_path):
    terminal = Terminal(Path(__file__).with_name("recipe"), tmp_path / "recipe")

    def listed(status=0):
        output = terminal.run("lowmem-ckpt list results/save --json", status)
        rows, _ = json.JSONDecoder().raw_decode(output)  # Its stderr follows.
        return {row["epoch"]: row for row in rows}

    def load(path):
        return torch.load(terminal.folder / path)

    terminal.run(TRAIN)
    terminal.set("train.yaml", number_of_epochs=5, lr="1.0e+30", weight_decay=1.0)
    terminal.set("train.yaml", keep_settings=["lr", "weight_decay"])
    terminal.run(TRAIN)
    diverged = listed(status=1)
    assert [bool(row["flaws"]) for row in diverged.values()] == [False] * 3 + [True] * 2

    # The next resume names the remedy.
    (rollback,) = set(
        re.findall("`(lowmem-ckpt rollback .*?)`", terminal.run(f"{TRAIN} --number_of_epochs 3"))
    )
    terminal.run(rollback)
    assert list(listed()) == [1, 2, 3]
    assert len(list(terminal.folder.rglob("CKPT.yaml"))) == 5

    terminal.set("train.yaml", number_of_epochs=4, lr=0.02, weight_decay=0.1, keep_settings=[])
    assert 'keep_settings=["weight_decay"]' in terminal.run(TRAIN)
    terminal.set("train.yaml", number_of_epochs=7, keep_settings=["weight_decay"])
    terminal.run(rollback)  # As in the script of a job that is requeued.
    terminal.run(TRAIN)
    finished = listed()
    groups = [load(f"{row['path']}/optimizer.ckpt")["param_groups"][0] for row in finished.values()]
    assert [group["weight_decay"] for group in groups] == [0] * 4 + [0.1] * 3
    scores_of_best = load("tested.pt")["scores"]

    terminal.run("lowmem-ckpt average results/save --latest 3 --output results/save")
    average = "results/save/CKPT+average"
    states = [load(f"{finished[epoch]['path']}/model.ckpt") for epoch in (5, 6, 7)]
    means = {key: sum(state[key] for state in states) / 3 for key in states[0]}
    torch.testing.assert_close(dict(load(f"{average}/model.ckpt")), means)
    terminal.run(f"{TRAIN} --evaluate_from {average}")
    scores = load("tested.pt")["scores"]
    assert not torch.allclose(scores, scores_of_best)

    terminal.run(f"lowmem-ckpt export {average} ../user/release --hparams inference.yaml")
    terminal.folder = tmp_path / "user"
    terminal.run(shlex.join(["python", "-c", CLASSIFY]))
    assert torch.equal(load("classified.pt")["scores"], scores)
    assert load("classified.pt")["labels"] == ["low", "middle", "high"]
