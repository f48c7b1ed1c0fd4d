"""What every benchmark needs: its folders, its data tables, the command line, and a place for results."""

import argparse
import json
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from roadscene.data.examples import Example, label_matrix, read_for
from roadscene.data.metrics import Scores, score
from roadscene.data.tables import write_table
from roadscene.engines import cpu
from roadscene.export.on_demand import ROADSCENE
from roadscene.models.manifest import ModelFolder

HERE = Path(__file__).resolve().parent
WORK = HERE / "work"
RESULTS = HERE / "results"
STARTER_WORDS = HERE.parent / "configs" / "starter_words.toml"
SWIN_T = "swin_tiny_patch4_window7_224.ms_in1k"
SWIN_B = "swin_base_patch4_window7_224.ms_in22k"
TRAINED_SWIN_B = "microsoft/swin-base-patch4-window7-224"


def arguments(
    description: str | None, parts: Iterable[str] = (), *, data: bool | None = True, on_request: Sequence[str] = ()
) -> argparse.Namespace:
    """The parts `on_request` run only when they are named."""
    parser = argparse.ArgumentParser(description=description)
    if data is not False:  # None makes it optional
        count = None if data else "?"
        parser.add_argument("data", nargs=count, type=lambda text: Path(text).resolve(), help="see docs/data.md")
    if parts := list(parts):
        parser.add_argument("--only", nargs="+", choices=parts, default=[p for p in parts if p not in on_request])
    WORK.mkdir(exist_ok=True)
    return parser.parse_args()


def roadscene(*words: object) -> str:
    return subprocess.run([*ROADSCENE, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def accuracy(model: object, data: Path, *options: object) -> dict[str, float]:
    words = ["eval", *([model] if model else []), data, "--json", *options]
    return {name: scores["accuracy"] for name, scores in json.loads(roadscene(*words))["attributes"].items()}


def scores(model: Path, examples: Sequence[Example]) -> dict[str, Scores]:
    """Of a checkpoint as `eval` gives them, but through the shared feature cache."""
    from roadscene.models.checkpoint import load_network
    from roadscene.train.inputs import FeatureCache
    from roadscene.train.loop import predict

    network = load_network(ModelFolder(model))
    logits = predict(network, FeatureCache(network, WORK / "features")([e.path for e in examples])).logits
    return score(network.schema, network.tip.probabilities(logits).numpy(), label_matrix(examples, network.schema))


def tested(model: Path, *tables: Path, split: str = "test") -> dict[str, float]:
    """Accuracy by attribute."""
    examples = [e for data in tables for e in read_for(ModelFolder(model).schema, data) if e.split == split]
    return {name: found.accuracy for name, found in scores(model, examples).items()}


def table(name: str, examples: Sequence[Example], only: str | None = None) -> Path:
    """A table in the work folder, with all of the examples' attributes or with one."""
    columns = [only] if only else list(dict.fromkeys(a for example in examples for a in example.labels))
    rows = [[str(e.path), e.split or "", e.group, *(e.labels.get(a, "") for a in columns)] for e in examples]
    write_table(WORK / f"{name}.csv", ["path", "split", "group", *columns], rows)
    return WORK / f"{name}.csv"


def config(name: str, *lines: str) -> Path:
    """Swin-T with the starter's narrow projector, and one feature cache for all benchmarks."""
    shared = [f'arch = "{SWIN_T}"', "projector_width = 256", f"feature_cache = {json.dumps(str(WORK / 'features'))}"]
    (WORK / f"{name}.toml").write_text("\n".join([*shared, *lines]) + "\n")
    return WORK / f"{name}.toml"


def made(name: str, *command: object) -> Path:
    """The output folder of a roadscene command, which runs unless it has finished before."""
    out = WORK / name
    with FileLock(WORK / f"{name}.lock"):
        if not (out / "model.json").exists() or (out / "unfinished").exists():
            roadscene(*command, "--out", out)
    return out


def words_file(name: str, described: dict[str, dict[str, list[str]]]) -> Path:
    lines = []
    for attribute, classes in described.items():
        lines += [f"[{attribute}]", *(f"{label} = {json.dumps(texts)}" for label, texts in classes.items())]
    (WORK / f"{name}-words.toml").write_text("\n".join(lines) + "\n")
    return WORK / f"{name}-words.toml"


def instruction_set() -> str:
    """Speeds compare only within one."""
    features = cpu.features()
    for feature, name in (
        ("AVX512VNNI", "avx512-vnni"),
        ("AVX_VNNI", "avx2-vnni"),
        ("AVX512F", "avx512"),
        ("AVX2", "avx2"),
    ):
        if feature in features:
            return name
    return platform.machine()


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return re.sub(r"\W+", "-", f"{name} {os.cpu_count()} cores {instruction_set()}").lower()


def results(name: str, machine: str | None = None) -> dict[str, Any]:
    path = RESULTS / (machine or hardware()) / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record(name: str, key: str, value: object) -> None:
    path = RESULTS / hardware() / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    WORK.mkdir(exist_ok=True)
    rounded = json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 4))
    with FileLock(WORK / "results.lock"):
        entries = sorted((results(name) | {key: rounded}).items())
        path.write_text("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in entries) + "\n}\n")
    print(name, key, json.dumps(rounded), flush=True)
