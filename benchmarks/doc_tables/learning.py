"""The tables of learning-results.md and fleet-results.md."""

from statistics import mean

from forgetting import METHODS
from kaa import ATTRIBUTES as BDD
from matplotlib.figure import Figure

from .rows import Rows, points, recorded, save, spread, table

PAIRS = ("RTK then KITTI", "BDD100K then DAWN")


@table
def updates() -> Rows:
    """A rejected update has no result."""
    yield ["Labels", "Outcome", "New data", *(f"{name}: {what}" for name in BDD for what in ("accuracy", "F1"))]
    for name, result in recorded("updates").items():
        cells = [""] * (1 + 2 * len(BDD))
        if "after" in result:
            both = result["before"], result["after"]
            (new,) = result["before"].keys() - {"bdd100k"}
            pairs = [[mean(accuracy for accuracy, _ in scores[new].values()) for scores in both]]
            pairs += [[scores["bdd100k"][attribute][index] for scores in both] for attribute in BDD for index in (0, 1)]
            cells = [" to ".join(points(*pair)) for pair in pairs]
        yield [name, "set aside" if result["set_aside"] else result["outcome"], *cells]


@table
def alignment() -> Rows:
    yield ["Camera", "Before", "After", "Share of the loss won back"]
    found = {name: result for name, result in recorded("alignment").items() if name.startswith("camera: ")}
    usual = found["camera: usual"]["before"]
    for name, result in found.items():
        loss, gain = usual - result["before"], result["after"] - result["before"]
        yield [
            name.removeprefix("camera: "),
            *points(result["before"], result["after"]),
            f"{gain / loss:.0%}" if loss else "",
        ]


@table
def familiarity() -> Rows:
    yield ["Pictures", "Frames", "Valid", "Familiar"]
    for name, found in recorded("familiarity").items():
        if name.startswith(("road: ", "other: ")):
            yield [name, found["frames"], *points(found["valid"], found["familiar"])]


@table
def forgetting() -> Rows:
    results, figure = recorded("forgetting"), Figure((9, 5.4), layout="constrained")
    yield ["Data", "Method", "Old: AUROC", "Old: F1", "New: AUROC", "New: F1", "New: accuracy"]
    columns = [("old", "auroc"), ("old", "f1"), ("new", "auroc"), ("new", "f1"), ("new", "accuracy")]
    for pair, plots in zip(PAIRS, figure.subplots(2, 2, sharey=True)):
        for row, method in enumerate(METHODS):
            runs = [result for key, result in results.items() if key.rpartition(",")[0] == f"{pair}, {method}"]
            runs = [run for run in runs if not run.get("verdict", "").startswith("rejected")]
            if not runs:
                yield [pair, method, "rejected", *[""] * (len(columns) - 1)]
                for plot in plots:
                    plot.text(0.5, row, "rejected", ha="center", va="center", transform=plot.get_yaxis_transform())
                continue
            values = {c: [mean(scores[c[1]] for scores in run[c[0]].values()) for run in runs] for c in columns}
            yield [pair, method, *(spread(values[column]) for column in columns)]
            for plot, metric in zip(plots, ("auroc", "f1")):
                for side, colour, offset in (("old", "C0", -0.12), ("new", "C1", 0.12)):
                    shown = [100 * value for value in values[side, metric]]
                    plot.plot(shown, [row + offset] * len(shown), "o", color=colour, alpha=0.6, label=f"{side} data")
                plot.set(
                    title=f"{pair}: {metric.upper()}",
                    yticks=range(len(METHODS)),
                    yticklabels=METHODS,
                    ylim=(len(METHODS) - 0.5, -0.5),
                )
                plot.grid(axis="x", alpha=0.3)
    figure.legend(handles=figure.axes[0].lines[:2], loc="outside lower center", ncols=2, frameon=False)
    save(figure, "forgetting.png")


@table
def probe_limit() -> Rows:
    pairs = [pair for result in recorded("probe_limit").values() for pair in result.values()]
    yield ["Shift on the probes", "Cases", "Mean real loss", "Worst real loss"]
    for low, high in ((0, 0.01), (0.01, 0.02), (0.02, 0.04), (0.04, 10)):
        if losses := [loss for shift, loss in pairs if low <= shift < high]:
            yield [f"{low} to {high}", len(losses), *points(mean(losses), max(losses))]


@table
def avalanche() -> Rows:
    yield ["", "Seconds", "DAWN weather", *(f"BDD100K {name}" for name in BDD)]
    for name, r in recorded("avalanche").items():
        yield [name, f"{r['seconds']:.0f}", *points(r["dawn"]["weather"], *(r["bdd100k"][a] for a in BDD))]


@table
def update_speed() -> Rows:
    found = recorded("update_speed")
    yield ["Labels while", "Median ms", "p99", "Frames", "Dropped", "Swaps"]
    for phase in ("idle", "updating", "swapping"):
        median, p99, *counts = found[f"labels while {phase}"].values()
        yield [phase, f"{median:.1f}", f"{p99:.1f}", *counts]


@table
def update_time() -> Rows:
    found = recorded("update_speed")
    whole = found["500 frames, 2 cores"]
    yield ["", "Seconds"]
    yield [
        f"An update on 500 frames, with {whole['candidates']} candidates",
        whole["seconds"],
    ]
    yield ["An update on 300, beside the 25 fps clip", found["update while driving"]["seconds"]]
    yield ["A swap, from the request to the reply (median)", f"{found['swap']['median_ms'] / 1000:.2f}"]


@table
def twenty_updates() -> Rows:
    """Only a promotion has a result."""
    yield ["Update", "Its labels", "Outcome", "New data", *(f"{name}: accuracy, F1" for name in BDD)]
    for key, result in recorded("twenty_updates").items():
        outcome = "set aside" if result.get("set_aside") else result.get("outcome", "")
        scores = [*points(result["new"]), *(", ".join(points(*result["old"][name])) for name in BDD)]
        if outcome != "rejected":
            title = {"00": "The factory model", "at once": "All the good labels at once"}.get(key) or int(key)
            yield [title, result.get("data", ""), outcome, *([""] * len(scores) if outcome == "set aside" else scores)]


@table
def fleet() -> Rows:
    results = {
        name: result for name, result in recorded("fleet").items() if isinstance(result, dict) and "whole" in result
    }
    before, pooled = (results[name]["whole"] for name in ("factory", "all together"))
    shown = ("fog", "rain", "snow", "monochrome")
    yield ["Model", "All eight", "Share of the gain", *shown, "Worst loss on BDD100K"]
    for name, result in sorted(results.items(), key=lambda entry: entry[1]["whole"]):
        loss = max(results["factory"]["old"][attribute] - result["old"][attribute] for attribute in BDD)
        share = (result["whole"] - before) / (pooled - before)
        yield [name, *points(result["whole"]), f"{share:.0%}", *points(*map(result["new"].get, shown), max(loss, 0))]


@table
def grid_actions() -> Rows:
    yield ["Attribute", "Wrong guesses", "One at a time", "Grid", "Share"]
    for name, found in recorded("grid_actions").items():
        yield [name, found["wrong"], found["singly"], found["grid"], f"{found['grid'] / found['singly']:.0%}"]
