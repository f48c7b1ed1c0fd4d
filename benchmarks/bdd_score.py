"""BDD100K as the paper scores it, with `undefined` as a class, by the number of labelled images."""

import random

import rig

from roadscene.data.examples import classes_in, read_examples
from roadscene.models.schema import Schema

if __name__ == "__main__":
    args = rig.arguments(__doc__, ["6020", "3000", "1500"])
    bdd = read_examples(args.data / "bdd100k.csv", keep_undefined=True)
    train = [example for example in bdd if example.split == "train"]
    random.Random(0).shuffle(train)
    val = [example for example in bdd if example.split == "val"][:200]
    schema = [f"{name} = {classes}" for name, classes in classes_in(bdd, Schema({})).items()]
    config = rig.config("bdd-score", "keep_undefined = true", "[schema]", *schema)
    for count in args.only:
        table = rig.table(f"bdd-{count}", train[: int(count)] + val)
        model = rig.made(f"bdd-{count}", "refine", rig.SWIN_T, table, "--epochs", 4, "--config", config)
        rig.record("bdd_score", count, rig.tested(model, args.data / "bdd100k.csv"))
