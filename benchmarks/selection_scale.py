"""Each selector on a million of Swin-B's embeddings: its time, and its memory beyond the embeddings."""

import time
import tracemalloc

import numpy as np
import rig

from roadscene.train import selection

COUNT, WIDTH, BUDGET = 1_000_000, 2048, 700

if __name__ == "__main__":
    rig.arguments(__doc__, data=False)
    random = np.random.default_rng(0)
    centres, pool = random.standard_normal((500, WIDTH), np.float32), np.empty((COUNT, WIDTH), np.float32)
    for chunk in np.split(pool, 100):
        random.random(out=chunk, dtype=np.float32)
        chunk += centres[random.integers(0, len(centres), len(chunk))]
    targets, labelled, doubt = centres + 0.5, pool[:BUDGET].copy(), random.random(COUNT)
    for name, select in {
        "cal": lambda: selection.nearest_to_targets(pool, targets, BUDGET),
        "mixed": lambda: selection.near_and_unsure(pool, doubt.take, targets, labelled, BUDGET),
        "coreset": lambda: selection.core_set(pool, labelled, BUDGET),
    }.items():
        tracemalloc.start()
        started, picks = time.perf_counter(), select()
        figures = {"seconds": time.perf_counter() - started, "extra_mb": tracemalloc.get_traced_memory()[1] / 1e6}
        tracemalloc.stop()
        rig.record("selection_scale", name, figures | {"picks": len(set(picks.tolist()))})
