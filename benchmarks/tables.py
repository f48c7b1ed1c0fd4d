"""Rewrites the docs' tables and plots from the results. A table lies between `<!-- NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable, Iterator
from statistics import mean, stdev

import rig
from active_learning import SELECTORS
from forgetting import METHODS
from kaa import ATTRIBUTES as BDD
from matplotlib.figure import Figure

from roadscene.engines.backend import MAX_INT8_LOSS
from roadscene.models.manifest import STARTERS

DOCS = rig.HERE.parent / "docs"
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
            found = rig.results("kaa")[f"{tasks}, {role}"]
            yield [tasks, role, *points(found["weather"], found["weather, on its training images"])]


@table
def stages() -> Rows:
    names = {"imagenet baseline": "ImageNet", "four tasks, averaged teacher": "After KAA", "kaa then cal": "After CAL"}
    return accuracies("kaa", names, BDD)


@table
def bdd_score() -> Rows:
    counts = sorted(rig.results("bdd_score"), key=int)
    return accuracies("bdd_score", {count: f"{int(count):,}" for count in counts}, BDD, "Labelled images")


@table
def selectors() -> Rows:
    results, figure = rig.results("active_learning"), Figure((6.4, 3.6), layout="constrained")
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
def starters() -> Rows:
    models = {name: rig.results(name) for name in STARTERS}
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
    results = rig.results("starter")
    rows = {name: found for name, found in results["test"].items() if name not in results["left out"]}
    yield ["Attribute", "Each class, with its recall", "Calibration error"]
    for name, found in (rows | {"weather, on DAWN": results["dawn"]["weather"]}).items():
        recall = ", ".join(f"`{label}` {100 * value:.0f}" for label, value in found["recall"].items())
        yield [name, recall, *points(found["calibration_error"])]


@table
def false_alarms() -> Rows:
    yield ["Taken for", *(f"`{name}` {light}" for name in STARTERS for light in ("by day", "at night"))]
    for label in ("tunnel", "unpaved", "wet"):
        yield [label, *points(*(s for name in STARTERS for s in rig.results(name)["false alarms"][label].values()))]


@table
def teaching() -> Rows:
    yield ["Attribute", "Seconds", "Accuracy", "Recall by class", "The starter's accuracy, before and after"]
    for name, found in rig.results("teaching").items():
        recall = ", ".join(f"{label} {100 * value:.0f}" for label, value in found["recall"].items())
        kept = ", ".join(f"{attribute} {' to '.join(points(*pair))}" for attribute, pair in found["kept"].items())
        yield [name, f"{found['seconds']:.0f}", *points(found["accuracy"]), recall, kept]


@table
def updates() -> Rows:
    """A rejected update has no result."""
    yield ["Labels", "Outcome", "New data", *(f"{name}: {what}" for name in BDD for what in ("accuracy", "F1"))]
    for name, result in rig.results("updates").items():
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
    found = {name: result for name, result in rig.results("alignment").items() if name.startswith("camera: ")}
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
    for name, found in rig.results("familiarity").items():
        if name.startswith(("road: ", "other: ")):
            yield [name, found["frames"], *points(found["valid"], found["familiar"])]


@table
def indexing() -> Rows:
    found = rig.results("indexing")
    yield ["An hour of 1080p30", "Seconds", "Times as fast as real time"]
    for name in ("roadscene", "ffmpeg and timm"):
        yield [name, f"{found[name]['seconds']:.0f}", f"{3600 / found[name]['seconds']:.0f}"]


@table
def ros_node() -> Rows:
    yield ["Encoding", "The node, ms", "rclpy's own conversion, ms"]
    yield from ([n, f"{r['node_ms']:.2f}", f"{r['rclpy_ms']:.2f}"] for n, r in rig.results("ros_node").items())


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
    """A peer is of equal accuracy if it meets the limit that our own INT8 must."""
    times, scores = rig.results("speed"), rig.results("speed-accuracy")
    exact = rig.results("trained_swin_b")["FP32"]["accuracy"]
    scores |= {name: exact for name in times if name.endswith("(fp32)")}
    losses = {name: 100 * max(exact[attribute] - scores[name][attribute] for attribute in BDD) for name in times}
    medians = {name: result["end_to_end"]["median_ms"] for name, result in times.items()}
    equals = [name for name in times if not name.startswith("roadscene") and losses[name] <= MAX_INT8_LOSS]
    best_peer_ms = min(medians[name] for name in equals)
    yield ["", "Frame to subscriber", "p99", "Model only", "Mean accuracy", "Worst loss", "Against the best equal peer"]
    for name in sorted(times, key=medians.get):
        milliseconds = (medians[name], times[name]["end_to_end"]["p99_ms"], times[name]["model_only"]["median_ms"])
        accuracy = points(mean(scores[name].values()))
        loss = f"{max(losses[name], 0):.2f}"
        yield [name, *(f"{ms:.1f}" for ms in milliseconds), *accuracy, loss, f"{best_peer_ms / medians[name]:.2f}x"]


@table
def drive_cost() -> Rows:
    yield ["Clip", "Frames", "Processor seconds a minute, every frame", "At 2 Hz", "Share", "Labels that agree, %"]
    for clip, found in rig.results("drive_cost").items():
        full, paced = found["processor_s, full rate"], found["processor_s, 2 Hz"]
        agreeing = ", ".join(f"{name} {100 * share:.1f}" for name, share in found["agreement"].items())
        yield [clip, found["frames"], full, paced, f"{paced / full:.0%}", agreeing]


@table
def cameras() -> Rows:
    yield ["Cameras", "Median", "p99"]
    for count in (1, 4, 8):
        yield [count, *(f"{ms:.0f}" for ms in rig.results("speed_more")[f"{count} cameras"].values())]


@table
def floor() -> Rows:
    found = rig.results("speed_more")["floor"]
    yield ["Floor set by", "Milliseconds"]
    yield [f"{found['operations'] / 1e9:.0f} billion operations", f"{found['arithmetic_ms']:.1f}"]
    yield [f"{found['weights'] / 1e6:.0f} million weights", f"{found['memory_ms']:.1f}"]


@table
def training_speed() -> Rows:
    yield ["", "Images a second"]
    yield from ([f"Training: {name}", f"{rate:.1f}"] for name, rate in rig.results("speed_more")["training"].items())
    loaders = {name: r for name, r in rig.results("interfaces").items() if name.startswith("loader")}
    yield from ([f"One core of the {name}", f"{r['images_a_second']:.0f}"] for name, r in loaders.items())


@table
def interfaces() -> Rows:
    """Worst first, by the share of its target that each takes."""
    found, updating = rig.results("interfaces"), rig.results("update_speed")
    daemon, own = found["starter daemon"], {n: found[f"own cost, {n} subscribers"]["median_ms"] for n in (1, 50)}
    rows = [
        ("The daemon's own cost a frame, at 1080p", own[1], 1, "ms"),
        ("The same with 50 subscribers", own[50], 50 * own[1], "ms"),
        ("First label", daemon["first_label_s"], 2, "s"),
        ("Resident memory", daemon["rss_mb"], 500, "MB"),
        (f"p99 at 25 fps ({daemon['drops']} of {daemon['frames']} frames dropped)", daemon["p99"], 40, "ms"),
        ("A daemon whose camera is away", found["camera away"]["percent_of_a_core"], 2, "% of a core"),
        *((f"`{name}` starting", seconds, 0.3, "s") for name, seconds in found["command start"].items()),
    ]
    for name, title in {"classify video": "`classify`, {} video frames", "classify images": "`classify`, {} images",
                        "eval": "`eval`, {} images"}.items():  # fmt: skip
        run = found[name]
        rows.append((title.format(f"{run['frames']:,}"), run["ms_a_frame"], 1.15 * run["model_ms"], "ms each"))
    for title, large, small in (
        ("`buffer import` of 10,000", found["import 10000"], found["import 1000"]),
        ("An update on 5,000 frames, one core", updating["5000 frames, 1 cores"], updating["500 frames, 1 cores"]),
    ):
        rows.append((title, large["seconds"], 10 * small["seconds"], "s"))
    yield ["What", "Measured", "Target", "Unit"]
    for title, measured, target, unit in sorted(rows, key=lambda row: -row[1] / row[2]):
        yield [title, f"{measured:.3g}", f"{float(f'{target:.3g}'):g}", unit]
    yield ["`classify`, one image", f"{found['classify one image']['seconds']:.2g}", "", "s"]


@table
def update_speed() -> Rows:
    found = rig.results("update_speed")
    yield ["Labels while", "Median ms", "p99", "Frames", "Dropped", "Swaps"]
    for phase in ("idle", "updating", "swapping"):
        median, p99, *counts = found[f"labels while {phase}"].values()
        yield [phase, f"{median:.1f}", f"{p99:.1f}", *counts]


@table
def update_time() -> Rows:
    found = rig.results("update_speed")
    whole = found["500 frames, 2 cores"]
    yield ["", "Seconds"]
    yield [
        f"An update on 500 frames, with {whole['candidates']} candidates",
        whole["seconds"],
    ]
    yield ["An update on 300, beside the 25 fps clip", found["update while driving"]["seconds"]]
    yield ["A swap, from the request to the reply (median)", f"{found['swap']['median_ms'] / 1000:.2f}"]


@table
def campaign() -> Rows:
    found = rig.results("faults")
    kills, damage, large = found["kills"], found["damaged files"], found["large buffer"]
    yield ["What", "How many"]
    yield ["Kills", kills["among quick promotions"] + kills["in a real update"]]
    yield ["Labels acknowledged between them", f"{kills['labels']:,}"]
    yield ["Promotions, and rollbacks", f"{kills['promoted']}, and {kills['rollback']}"]
    yield [f"Ways of damaging {damage['files']} state files", damage["cases"]]
    yield from ([f"Seconds with {large['frames']:,} frames: {what}", took] for what, took in large["seconds"].items())


@table
def endurance() -> Rows:
    run = rig.results("faults")["endurance"]
    yield ["Frames so far", "Resident MB", "Open files", "Threads", "Median latency, ms", "Buffer on disk, MB"]
    for tenth in (1, 2, 4, 6, 8, 10):
        yield [
            f"{int(round(run['frames'] * tenth / 10, -4)):,}",
            *(f"{v:.3g}" for v in run["phases"][tenth - 1].values()),
        ]


@table
def precisions() -> Rows:
    floats, int8 = rig.results("trained_swin_b"), rig.results("speed-accuracy")
    yield ["", *BDD]
    for name, scores in (
        ("FP32", floats["FP32"]["accuracy"]),
        ("FP16, simulated", floats["FP16, simulated"]["accuracy"]),
        ("INT8, OpenVINO", int8["roadscene, openvino (int8)"]),
        ("INT8, ONNX Runtime", int8["roadscene, onnxruntime_cpu (int8)"]),
    ):
        yield [name, *points(*(scores[attribute] for attribute in BDD))]


def markdown(match: re.Match[str]) -> str:
    header, *rows = TABLES[match[1]]()
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"<!-- {match[1]} -->", *lines, "<!-- end -->"])


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(re.sub(r"<!-- (\w+) -->.*?<!-- end -->", markdown, page.read_text(), flags=re.DOTALL))
