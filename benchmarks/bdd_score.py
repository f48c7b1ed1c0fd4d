"""BDD100K as the paper scores it, with `undefined` as a class: `starter-b`'s recipe, by the number of labels.

Every training image is in the pool, and the teacher labels those that have no label.
"""

import random
from pathlib import Path

import rig
from kaa import ATTRIBUTES
from starter import NOISY

from roadscene.data.examples import read_examples
from roadscene.train.teaching.words import read_words

FOR_THRESHOLDS = 100  # validation images; they count among the 1,500


def taught(data: Path, count: int) -> Path:
    bdd = read_examples(data / "bdd100k.csv", keep_undefined=True)
    train, val = ([example for example in bdd if example.split == split] for split in ("train", "val"))
    chosen = train + val
    if count < len(train):
        chosen = random.Random(0).sample(train, count - FOR_THRESHOLDS) + val[:FOR_THRESHOLDS]
    described = read_words(rig.STARTER_WORDS)
    words = rig.words_file("bdd", {name: described[name] | {"undefined": ["a road"]} for name in ATTRIBUTES})
    for_accuracy = [f"teach.points_for_recall.{name} = 0" for name in ATTRIBUTES]
    options = [
        "--model",
        rig.TRAINED_SWIN_B,
        "--config",
        rig.config("bdd", "keep_undefined = true", NOISY, *for_accuracy),
    ]
    options += ["--labelled", rig.table(f"bdd-{count}", chosen)]
    return rig.made(f"bdd-{count}", "teach", words, "--images", rig.table("bdd-pool", train), *options)


if __name__ == "__main__":
    args = rig.arguments(__doc__, ["6020", "1500"])
    for count in args.only:
        rig.record("bdd_score", count, rig.tested(taught(args.data, int(count)), args.data / "bdd100k.csv"))
