"""A new attribute from 500 images and five labels a class: the time, what is learned, and what is kept."""

import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import rig
from starter import looked_at, split_of

from roadscene.core.storage import remove
from roadscene.train.teaching.words import read_words

ATTRIBUTE, IMAGES, LABELS_A_CLASS = "road_condition", 500, 5


def main(data: Path) -> None:
    """Half the pool is random and half is rich in rare classes, as the drives that a user gathers for it would be."""
    shuffled = [
        random.Random(0).sample(found, len(found)) for found in (looked_at(data, n) for n in ("random", "shortlisted"))
    ]
    pool = [example for examples in shuffled for example in examples[: IMAGES // 2]]
    classes = read_words(rig.STARTER_WORDS)[ATTRIBUTE]
    labelled = [e for name in classes for e in [e for e in pool if e.labels.get(ATTRIBUTE) == name][:LABELS_A_CLASS]]
    remove(out := rig.WORK / "taught")
    options = ["--images", rig.table("teach-pool", pool), "--labelled", rig.table("teach-labels", labelled, ATTRIBUTE)]
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ.setdefault("HF_HOME", str(Path("~/.cache/huggingface").expanduser()))
        os.environ["XDG_CACHE_HOME"] = empty_cache
        started = time.monotonic()
        rig.roadscene("teach", rig.words_file("teach", {ATTRIBUTE: classes}), *options, "--out", out)
        seconds = time.monotonic() - started

    found, old = rig.scores(out, looked_at(data, "held_out"))[ATTRIBUTE], split_of(data, "bdd100k")
    before, after = (rig.scores(model, old) for model in (rig.WORK / "starter-bundle", out))
    figures = {"seconds": seconds, "accuracy": found.accuracy, "recall": found.recall}
    figures["mean recall"] = float(np.mean(list(found.recall.values())))
    rig.record("teaching", ATTRIBUTE, figures | {"kept": {a: [before[a].accuracy, after[a].accuracy] for a in before}})


if __name__ == "__main__":
    main(rig.arguments(__doc__).data)
