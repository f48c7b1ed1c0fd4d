"""KAA from single-label data: against one model per task, against no distillation, and the paper's Table III."""

import logging
import random
from pathlib import Path

import rig
from msgspec.structs import replace

from roadscene.core.settings import load_settings
from roadscene.core.storage import remove
from roadscene.data.examples import Example, classes_in, label_matrix, read_examples
from roadscene.data.metrics import accuracies
from roadscene.models.backbone import new_network
from roadscene.models.network import SceneNet
from roadscene.models.schema import Schema
from roadscene.train.inputs import FeatureCache, InMemory
from roadscene.train.job import Job, Labelled
from roadscene.train.kaa import accumulate
from roadscene.train.loop import predict
from roadscene.train.settings import TrainSettings

ATTRIBUTES = ("time_of_day", "weather", "scene")


def thirds(data: Path, most: int | None = None) -> dict[str, Path]:
    """BDD100K's rides dealt into three single-label tables, and RTK. `most` caps the training images of each."""
    bdd = read_examples(data / "bdd100k.csv")
    rides = sorted({example.group for example in bdd})
    task = {ride: ATTRIBUTES[index % 3] for index, ride in enumerate(rides)}
    sets = {name: [e for e in bdd if task[e.group] == name and name in e.labels] for name in ATTRIBUTES}
    sets["road_surface"] = read_examples(data / "rtk.csv")
    return {name: rig.table(f"{name}-{most or 'all'}", capped(found, most), name) for name, found in sets.items()}


def capped(examples: list[Example], most: int | None) -> list[Example]:
    if most is None:
        return [example for example in examples if example.split != "test"]
    shuffled = random.Random(0).sample(examples, len(examples))
    return [e for e in shuffled if e.split == "train"][:most] + [e for e in shuffled if e.split == "val"][: most // 8]


def every_class(data: Path, *tables: str) -> list[str]:
    """Config lines that name the classes, since a subset may miss a rare one."""
    classes = classes_in([e for name in tables for e in read_examples(data / f"{name}.csv")], Schema({}))
    return ["[schema]", *(f"{name} = {values}" for name, values in classes.items())]


def foundation(data: Path) -> Path:
    config = rig.config("kaa", *every_class(data, "bdd100k", "rtk"))
    return rig.made("kaa", "train", *thirds(data).values(), "--freeze-trunk", "--cycles", 10, "--config", config)


def tested(model: Path, data: Path) -> dict[str, float]:
    return rig.tested(model, data / "bdd100k.csv", data / "rtk.csv")


def single(data: Path) -> None:
    scores, config = {}, rig.config("single")
    for name, table in thirds(data).items():
        model = rig.made(f"single-{name}", "refine", rig.SWIN_T, table, "--epochs", 4, "--config", config)
        scores |= tested(model, data)
    rig.record("kaa", "one model per task", scores)


def teacher_and_student(name: str, tables: list[Path], config: Path) -> tuple[SceneNet, SceneNet, Job, Labelled]:
    """One run of KAA gives both: its averaged teacher, which `train` saves, and its student."""
    settings = load_settings(TrainSettings, config)
    job = Job("train", settings.arch, tables, rig.WORK / name, settings, frozen_trunk=settings.kaa.freeze_trunk)
    remove(job.out)
    job.claim_folder()
    splits = job.splits(tables)
    student = job.network(job.schema_for(splits.train + splits.val))
    train, val = job.labelled(student, splits.train, training=True), job.labelled(student, splits.val)
    journal = job.journal(student, splits.train)
    teacher = accumulate(student, train, Labelled(InMemory([]), val.labels[:0]), settings, journal)
    job.save(teacher, train, val, journal, "cycle")
    job.finish()
    return teacher, student, job, train


def scored(network: SceneNet, job: Job, data: Path) -> dict[str, float]:
    test = [e for name in ("bdd100k", "rtk") for e in read_examples(data / f"{name}.csv") if e.split == "test"]
    labelled = job.labelled(network, [e for e in test if e.labels.keys() & network.schema.attributes.keys()])
    return accuracies(network.schema, predict(network, labelled.inputs).logits.numpy(), labelled.labels)


def weather_gap(data: Path, alone: bool) -> None:
    """Why KAA is behind on weather: for its averaged teacher, for the other tasks, or for learning by heart."""
    tables = [table for name, table in thirds(data).items() if name == "weather" or not alone]
    classes = [] if alone else every_class(data, "bdd100k", "rtk")
    name = "kaa-weather" if alone else "kaa"
    config = rig.config(f"{name}-10", *classes, "[kaa]", "freeze_trunk = true", "cycles = 10")
    teacher, student, job, train = teacher_and_student(name, tables, config)
    for role, network in (("averaged teacher", teacher), ("student", student)):
        on_training = accuracies(network.schema, predict(network, train.inputs).logits.numpy(), train.labels)
        figures = scored(network, job, data) | {"weather, on its training images": on_training["weather"]}
        rig.record("kaa", f"{'weather alone' if alone else 'four tasks'}, {role}", figures)


def whole_backbone(data: Path, distillation: str) -> None:
    lines = ["batch_size = 16", *every_class(data, "bdd100k", "rtk"), "[kaa]", f'distillation = "{distillation}"']
    name = f"whole-{distillation}"
    tables, config = list(thirds(data, 96).values()), rig.config(name, *lines, "cycles = 8")
    teacher, student, job, _ = teacher_and_student(name, tables, config)
    for role, network in (("averaged teacher", teacher), ("student", student)):
        rig.record("kaa", f"whole backbone, distillation {distillation}, {role}", scored(network, job, data))


def stages(data: Path) -> None:
    """Table III. As in the paper, the baseline's heads are untrained, and a round is 1% of the pool."""
    bdd = read_examples(data / "bdd100k.csv")
    test = [example for example in bdd if example.split == "test"]
    baseline = new_network(rig.SWIN_T, Schema.of(classes_in(bdd, Schema({}))), projector_width=256)
    logits = predict(baseline, FeatureCache(baseline, rig.WORK / "features")([e.path for e in test])).logits
    rig.record(
        "kaa", "imagenet baseline", accuracies(baseline.schema, logits.numpy(), label_matrix(test, baseline.schema))
    )
    pool = rig.table("pool", [example for example in bdd if example.split == "train"])
    targets = rig.table("targets", [replace(e, labels={}) for e in bdd if e.split == "val"])
    options = [
        "--pool",
        pool,
        "--targets",
        targets,
        "--oracle",
        pool,
        "--budget",
        60,
        "--selector",
        "cal",
        "--epochs",
        4,
    ]
    model = rig.made("kaa-cal", "refine", foundation(data), *options, "--config", rig.config("kaa-cal"))
    rig.record("kaa", "kaa then cal", tested(model, data))


PARTS = {
    "joint": lambda data: weather_gap(data, alone=False),
    "weather": lambda data: weather_gap(data, alone=True),
    "single": single,
    "distilled": lambda data: whole_backbone(data, "all"),
    "undistilled": lambda data: whole_backbone(data, "none"),
    "stages": stages,
}

if __name__ == "__main__":
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        PARTS[part](args.data)
