"""The tables of training-results.md and starter.md."""

from statistics import mean, stdev

from active_learning import SELECTORS
from kaa import ATTRIBUTES as BDD
from matplotlib.figure import Figure

from roadscene.models.manifest import STARTERS

from .rows import Rows, points, recorded, save, spread, table


def accuracies(file: str, names: dict[str, str], attributes: tuple[str, ...], first: str = "") -> Rows:
    yield [first, *attributes, "Mean"]
    for key, title in names.items():
        scores = [recorded(file)[key][attribute] for attribute in attributes]
        yield [title, *points(*scores, mean(scores))]


@table
def kaa() -> Rows:
    names = {"four tasks, averaged teacher": "KAA", "one model per task": "One model per task"}
    return accuracies("kaa", names, (*BDD, "road_surface"))


@table
def distillation() -> Rows:
    names = {
        "whole backbone, distillation all, averaged teacher": "Distillation, and the averaged teacher",
        "whole backbone, distillation none, averaged teacher": "The averaged teacher alone",
        "whole backbone, distillation none, student": "Neither",
    }
    return accuracies("kaa", names, (*BDD, "road_surface"))


@table
def weather_gap() -> Rows:
    yield ["KAA on", "Model", "Weather", "On its own training images"]
    for tasks in ("four tasks", "weather alone"):
        for role in ("averaged teacher", "student"):
            found = recorded("kaa")[f"{tasks}, {role}"]
            yield [tasks, role, *points(found["weather"], found["weather, on its training images"])]


@table
def stages() -> Rows:
    names = {"imagenet baseline": "ImageNet", "four tasks, averaged teacher": "After KAA", "kaa then cal": "After CAL"}
    return accuracies("kaa", names, BDD)


@table
def bdd_score() -> Rows:
    counts = sorted(recorded("bdd_score"), key=int)
    return accuracies("bdd_score", {count: f"{int(count):,}" for count in counts}, BDD, "Labelled images")


@table
def selectors() -> Rows:
    results, figure = recorded("active_learning"), Figure((6.4, 3.6), layout="constrained")
    plot = figure.subplots()
    yield ["Selector", *(f"{60 * n} labelled" for n in range(1, 6)), "Nights among the picks"]
    yield ["None: the foundation", *points(*[results["foundation"]] * 5), ""]
    for name in SELECTORS:
        runs = [run for key, run in results.items() if key.startswith(f"{name} ")]
        rounds = [list(column) for column in zip(*(run["test"] for run in runs))]
        errors = [100 * stdev(scores) for scores in rounds] if len(runs) > 1 else None
        plot.errorbar(range(60, 301, 60), [100 * mean(scores) for scores in rounds], errors, label=name, capsize=3)
        yield [f"`{name}`", *map(spread, rounds), f"{mean(run['nights'] for run in runs):.0%}"]
    plot.axhline(100 * results["foundation"], color="grey", linestyle=":", label="foundation")
    plot.set(xlabel="images labelled", ylabel="mean test accuracy (%)", xticks=range(60, 301, 60))
    figure.legend(loc="outside right center", frameon=False)
    save(figure, "selectors.png")


@table
def refine_round() -> Rows:
    yield ["Trunk features", "CPU seconds", "Mean accuracy"]
    yield from ([name, f"{r['seconds']:.0f}", *points(r["accuracy"])] for name, r in recorded("refine_round").items())


@table
def selection_scale() -> Rows:
    yield ["Selector", "Seconds", "Extra MB"]
    yield from (
        [f"`{n}`", f"{r['seconds']:.0f}", f"{r['extra_mb']:.0f}"] for n, r in recorded("selection_scale").items()
    )


@table
def starters() -> Rows:
    models = {name: recorded(name) for name in STARTERS}
    yield ["Attribute", "Images", *(f"`{name}`: {what}" for name in models for what in ("accuracy", "mean recall"))]
    for attribute, first in models["starter"]["test"].items():
        cells = []
        for results in models.values():
            found, note = results["test"][attribute], " (left out)" * (attribute in results["left out"])
            accuracy, recall = points(found["accuracy"], mean(found["recall"].values()))
            cells += [accuracy, recall + note]
        yield [attribute, first["count"], *cells]


@table
def starter_classes() -> Rows:
    results = recorded("starter")
    rows = {name: found for name, found in results["test"].items() if name not in results["left out"]}
    yield ["Attribute", "Each class, with its recall", "Calibration error"]
    for name, found in (rows | {"weather, on DAWN": results["dawn"]["weather"]}).items():
        recall = ", ".join(f"`{label}` {100 * value:.0f}" for label, value in found["recall"].items())
        yield [name, recall, *points(found["calibration_error"])]


@table
def false_alarms() -> Rows:
    yield ["Taken for", *(f"`{name}` {light}" for name in STARTERS for light in ("by day", "at night"))]
    for label in ("tunnel", "unpaved", "wet"):
        yield [label, *points(*(s for name in STARTERS for s in recorded(name)["false alarms"][label].values()))]


@table
def teaching() -> Rows:
    yield ["Attribute", "Seconds", "Accuracy", "Recall by class", "The starter's accuracy, before and after"]
    for name, found in recorded("teaching").items():
        recall = ", ".join(f"{label} {100 * value:.0f}" for label, value in found["recall"].items())
        kept = ", ".join(f"{attribute} {' to '.join(points(*pair))}" for attribute, pair in found["kept"].items())
        yield [name, f"{found['seconds']:.0f}", *points(found["accuracy"]), recall, kept]
