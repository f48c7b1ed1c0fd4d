"""Rewrites the docs' tables and plots from the results. A table lies between `<!-- NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable, Iterator
from statistics import mean, stdev

import rig
from matplotlib.figure import Figure

DOCS = rig.HERE.parent / "docs"
BDD = ("time_of_day", "weather", "scene")
SELECTORS = ("random", "cal", "mixed", "coreset", "learning_loss")
METHODS = ("before", "fine-tuning", "paper's LFL", "ours", "joint")
PAIRS = ("RTK then KITTI", "BDD100K then DAWN")

Rows = Iterator[list[object]]
TABLES: dict[str, Callable[[], Rows]] = {}


def table(make: Callable[[], Rows]) -> Callable[[], Rows]:
    TABLES[make.__name__] = make
    return make


def points(*shares: float) -> list[str]:
    return [f"{100 * share:.1f}" for share in shares]


def spread(shares: list[float]) -> str:
    return f"{100 * mean(shares):.1f}" + (f" ± {100 * stdev(shares):.1f}" if len(shares) > 1 else "")


def accuracies(file: str, names: dict[str, str], attributes: tuple[str, ...], first: str = "") -> Rows:
    yield [first, *attributes, "Mean"]
    for key, title in names.items():
        scores = [rig.results(file)[key][attribute] for attribute in attributes]
        yield [title, *points(*scores, mean(scores))]


def save(figure: Figure, name: str) -> None:
    figure.savefig(DOCS / "pictures" / name, dpi=90)


@table
def kaa() -> Rows:
    names = {"kaa": "KAA, frozen trunk, 10 cycles", "one model per task": "One model per task, frozen trunk"}
    names |= {
        f"whole backbone, distillation {d}": f"KAA on a subset, whole backbone, distillation: {d}"
        for d in ("all", "none")
    }
    return accuracies("kaa", names, (*BDD, "road_surface"))


@table
def stages() -> Rows:
    return accuracies("kaa", {"imagenet baseline": "ImageNet", "kaa": "After KAA", "kaa then cal": "After CAL"}, BDD)


@table
def bdd_score() -> Rows:
    counts = sorted(rig.results("bdd_score"), key=int)
    return accuracies("bdd_score", {count: f"{int(count):,}" for count in counts}, BDD, "Labelled images")


@table
def selectors() -> Rows:
    results, figure = rig.results("active_learning"), Figure((6.4, 3.6), layout="constrained")
    plot = figure.subplots()
    yield ["Selector", *(f"{60 * n} labelled" for n in range(1, 6)), "Validation, at 300"]
    for name in SELECTORS:
        runs = [results[f"{name} {seed}"] for seed in range(3)]
        rounds = [list(column) for column in zip(*(run["test"] for run in runs))]
        plot.errorbar(
            range(60, 301, 60), [100 * mean(r) for r in rounds], [100 * stdev(r) for r in rounds], label=name, capsize=3
        )
        yield [f"`{name}`", *map(spread, rounds), spread([run["validation"] for run in runs])]
    plot.axhline(100 * results["foundation"], color="grey", linestyle=":", label="before")
    plot.set(xlabel="images labelled", ylabel="mean test accuracy (%)", xticks=range(60, 301, 60))
    figure.legend(loc="outside right center", frameon=False)
    save(figure, "selectors.png")


@table
def refine_round() -> Rows:
    yield ["Trunk features", "CPU seconds", "Mean accuracy"]
    yield from (
        [name, f"{r['seconds']:.0f}", *points(r["accuracy"])] for name, r in rig.results("refine_round").items()
    )


@table
def selection_scale() -> Rows:
    yield ["Selector", "Seconds", "Extra MB"]
    yield from (
        [f"`{n}`", f"{r['seconds']:.0f}", f"{r['extra_mb']:.0f}"] for n, r in rig.results("selection_scale").items()
    )


@table
def starter() -> Rows:
    yield ["Test split", "Attribute", "Images", "Accuracy", "Calibration error", "Recall by class"]
    for data in ("bdd100k", "dawn"):
        for name, s in rig.results("starter")[data]["attributes"].items():
            recall = ", ".join(f"{label} {100 * value:.0f}" for label, value in s["recall"].items())
            yield [data, name, s["count"], *points(s["accuracy"], s["calibration_error"]), recall]


@table
def updates() -> Rows:
    yield ["Labels", "Outcome", "New data", *BDD]
    for name, result in rig.results("updates").items():
        before, after = result["before"], result.get("after")

        def moved(pick: Callable[[dict], float], before: dict = before, after: dict | None = after) -> str:
            return " to ".join(points(*(pick(scores) for scores in (before, after) if scores)))

        new = [moved(lambda s, test=test: mean(s[test].values())) for test in before if test != "bdd100k"]
        yield [name, result["outcome"], *(new or [""]), *(moved(lambda s, a=a: s["bdd100k"][a]) for a in BDD)]


@table
def forgetting() -> Rows:
    results, figure = rig.results("forgetting"), Figure((9, 5.4), layout="constrained")
    yield ["Data", "Method", "Old: AUROC", "Old: F1", "New: AUROC", "New: F1", "New: accuracy"]
    columns = [("old", "auroc"), ("old", "f1"), ("new", "auroc"), ("new", "f1"), ("new", "accuracy")]
    for pair, plots in zip(PAIRS, figure.subplots(2, 2, sharey=True)):
        for row, method in enumerate(METHODS):
            runs = [result for key, result in results.items() if key.startswith(f"{pair}, {method},")]
            values = {c: [mean(scores[c[1]] for scores in run[c[0]].values()) for run in runs] for c in columns}
            yield [pair, method, *(spread(values[column]) for column in columns)]
            for plot, metric in zip(plots, ("auroc", "f1")):
                for side, colour, offset in (("old", "C0", -0.12), ("new", "C1", 0.12)):
                    shown = [100 * value for value in values[side, metric]]
                    plot.plot(shown, [row + offset] * len(shown), "o", color=colour, alpha=0.6, label=f"{side} data")
                plot.set(title=f"{pair}: {metric.upper()}", yticks=range(5), yticklabels=METHODS, ylim=(4.5, -0.5))
                plot.grid(axis="x", alpha=0.3)
    figure.legend(handles=figure.axes[0].lines[:2], loc="outside lower center", ncols=2, frameon=False)
    save(figure, "forgetting.png")


@table
def twenty_updates() -> Rows:
    (first, *rest), figure = rig.results("twenty_updates").values(), Figure((8, 3.6), layout="constrained")
    plot = figure.subplots()
    yield ["Attribute", "Factory", "Lowest", "After the last"]
    for name in BDD:
        scores = [result["test"][name] for result in (first, *rest)]
        plot.plot([100 * (score - scores[0]) for score in scores], marker=".", label=name)
        yield [name, *points(scores[0], min(scores), scores[-1])]
    plot.axhline(-2, color="red", linestyle=":", label="the bound")
    names = [f"{'* ' * (result['outcome'] == 'promoted')}{result['data']}" for result in rest]
    plot.set_xticks(range(len(rest) + 1), ["factory", *names], rotation=60, ha="right", fontsize="small")
    plot.set(ylabel="points against the factory model", xlabel="each update's data (* promoted)")
    figure.legend(loc="outside right center", frameon=False)
    save(figure, "twenty-updates.png")


@table
def probe_limit() -> Rows:
    pairs = [pair for result in rig.results("probe_limit").values() for pair in result.values()]
    yield ["Shift on the probes", "Cases", "Mean real loss", "Worst real loss"]
    for low, high in ((0, 0.0175), (0.0175, 0.035), (0.035, 0.07), (0.07, 1)):
        if losses := [loss for shift, loss in pairs if low <= shift < high]:
            yield [f"{low} to {high}", len(losses), *points(mean(losses), max(losses))]


@table
def avalanche() -> Rows:
    yield ["", "Seconds", "DAWN weather", *(f"BDD100K {name}" for name in BDD)]
    for name, r in rig.results("avalanche").items():
        yield [name, f"{r['seconds']:.0f}", *points(r["dawn"]["weather"], *(r["bdd100k"][a] for a in BDD))]


@table
def speed() -> Rows:
    results = rig.results("speed")
    peers = [result for name, result in results.items() if not name.startswith("roadscene")]
    best = {kind: min(peer[kind]["median_ms"] for peer in peers) for kind in ("end_to_end", "model_only")}
    yield [
        "",
        "Frame to subscriber",
        "p99",
        "Against the fastest peer",
        "Model only",
        "p99",
        "Against the fastest peer",
    ]
    for name, result in sorted(results.items(), key=lambda item: item[1]["end_to_end"]["median_ms"]):
        cells = [
            (f"{result[k]['median_ms']:.1f}", f"{result[k]['p99_ms']:.1f}", f"{best[k] / result[k]['median_ms']:.2f}x")
            for k in best
        ]
        yield [name, *cells[0], *cells[1]]


def shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key.replace('_', ' ')} {shown(inner)}" for key, inner in value.items())
    return (
        f"{float(f'{value:.3g}'):g}"
        if isinstance(value, float)
        else f"{value:,}"
        if isinstance(value, int)
        else str(value)
    )


def listing(file: str) -> Callable[[], Rows]:
    return lambda: iter([["What", "Figures"], *([key, shown(value)] for key, value in rig.results(file).items())])


TABLES |= {name: listing(name) for name in ("update_speed", "interfaces", "speed_more")}


def markdown(match: re.Match[str]) -> str:
    header, *rows = TABLES[match[1]]()
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"<!-- {match[1]} -->", *lines, "<!-- end -->"])


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(re.sub(r"<!-- (\w+) -->.*?<!-- end -->", markdown, page.read_text(), flags=re.DOTALL))
