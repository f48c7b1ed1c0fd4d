"""The tables of benchmarks.md."""

from statistics import mean

from kaa import ATTRIBUTES as BDD

from roadscene.engines.qualification import MAX_INT8_LOSS

from .rows import WITH_VNNI, WITHOUT_VNNI, Rows, points, recorded, table


@table
def indexing() -> Rows:
    found = recorded("indexing")
    yield ["An hour of 1080p30", "Seconds", "Times as fast as real time"]
    for name in ("roadscene", "ffmpeg and timm"):
        yield [name, f"{found[name]['seconds']:.0f}", f"{3600 / found[name]['seconds']:.0f}"]


@table
def ros_node() -> Rows:
    yield ["Encoding", "The node, ms", "rclpy's own conversion, ms"]
    yield from ([n, f"{r['node_ms']:.2f}", f"{r['rclpy_ms']:.2f}"] for n, r in recorded("ros_node").items())


@table
def speed() -> Rows:
    return side_by_side(WITH_VNNI)


@table
def speed_without_vnni() -> Rows:
    return side_by_side(WITHOUT_VNNI)


def side_by_side(machine: str) -> Rows:
    """A peer is of equal accuracy if it meets the limit that our own INT8 must."""
    times, scores = recorded("speed", machine), recorded("speed-accuracy", machine)
    exact = scores["roadscene, openvino (fp32)"]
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
    yield ["Processor", "Clip", "Processor seconds a minute, every frame", "At 2 Hz", "Share", "Dropped at 30 fps"]
    for title, machine in (("With VNNI", WITH_VNNI), ("AVX2", WITHOUT_VNNI)):
        for clip, found in recorded("drive_cost", machine).items():
            full, paced = found["processor_s, full rate"], found["processor_s, 2 Hz"]
            dropped = f"{found['dropped at the full rate']} of {found['frames']}"
            yield [title, clip, full, paced, f"{paced / full:.0%}", dropped]


@table
def drive_agreement() -> Rows:
    yield ["Clip", "Labels that agree, %", "The lowest attribute"]
    for clip, found in recorded("drive_cost", WITHOUT_VNNI).items():
        shares = found["agreement"]
        lowest = min(shares, key=shares.get)
        yield [clip, *points(mean(shares.values())), f"{lowest}, {100 * shares[lowest]:.1f}" * (shares[lowest] < 1)]


@table
def cameras() -> Rows:
    yield ["Cameras", "Median", "p99"]
    for count in (1, 4, 8):
        yield [count, *(f"{ms:.0f}" for ms in recorded("speed_more")[f"{count} cameras"].values())]


@table
def floor() -> Rows:
    found = recorded("speed_more")["floor"]
    yield ["Floor set by", "Milliseconds"]
    yield [f"{found['operations'] / 1e9:.0f} billion operations", f"{found['arithmetic_ms']:.1f}"]
    yield [f"{found['weights'] / 1e6:.0f} million weights", f"{found['memory_ms']:.1f}"]


@table
def training_speed() -> Rows:
    yield ["", "Images a second"]
    yield from ([f"Training: {name}", f"{rate:.1f}"] for name, rate in recorded("speed_more")["training"].items())
    loaders = {name: r for name, r in recorded("interfaces").items() if name.startswith("loader")}
    yield from ([f"One core of the {name}", f"{r['images_a_second']:.0f}"] for name, r in loaders.items())


@table
def interfaces() -> Rows:
    """Worst first, by the share of its target that each takes."""
    found, updating = recorded("interfaces"), recorded("update_speed")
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
def precisions() -> Rows:
    floats, int8 = recorded("trained_swin_b"), recorded("speed-accuracy")
    yield ["", *BDD]
    for name, scores in (
        ("FP32", floats["FP32"]["accuracy"]),
        ("FP16, simulated", floats["FP16, simulated"]["accuracy"]),
        ("INT8, `fused_cpu`", int8["roadscene, fused_cpu (int8)"]),
        ("INT8, OpenVINO", int8["roadscene, openvino (int8)"]),
        ("INT8, ONNX Runtime", int8["roadscene, onnxruntime_cpu (int8)"]),
    ):
        yield [name, *points(*(scores[attribute] for attribute in BDD))]


@table
def full_buffer() -> Rows:
    few, many = (recorded("full_buffer")[count] for count in ("100", "10000"))
    yield ["Seconds for", "100 frames", "10,000 frames"]
    yield from ([name, f"{few[name]:.2f}", f"{many[name]:.2f}"] for name in sorted(many, key=many.get, reverse=True))
