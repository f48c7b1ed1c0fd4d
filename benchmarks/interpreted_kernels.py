"""The `fused` kernels on the trained Swin-B and a real image, in Triton's interpreter, against FP32."""

import os

os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported

import numpy as np
import rig
import torch
from trained_swin_b import bdd_split, prepared, trained_bundle

from roadscene.engines.backend import Backend
from roadscene.engines.engine import Part
from roadscene.engines.fused import program
from roadscene.engines.triton_graph import TritonOps

IMAGES = 1

if __name__ == "__main__":
    data = rig.arguments(__doc__).data
    bundle, frames = trained_bundle(data), prepared(bdd_split(data, "val")[:: 900 // IMAGES][:IMAGES])
    exact_probs, fetch_exact = Backend("openvino", bundle, precision="fp32").load_tip(bundle).classify(frames)
    trunk, tip = (program(Part(bundle, name, "fp16", 1), TritonOps("cpu")) for name in ("trunk", "tip"))
    feature_errors, probability_errors = [], []
    for frame, features, probs in zip(frames, fetch_exact(), exact_probs):
        trunk.source.copy_(torch.from_numpy(frame))
        trunk.run()
        tip.source.copy_(trunk.result)
        tip.run()
        feature_errors.append(np.linalg.norm(trunk.result[0].numpy() - features) / np.linalg.norm(features))
        probability_errors.append(np.abs(tip.result[0].numpy() - probs).max())
    figures = {"images": IMAGES, "launches": len(trunk.launches) + len(tip.launches)}
    figures |= {"feature error": float(max(feature_errors)), "probability error": float(max(probability_errors))}
    rig.record("trained_swin_b", "fused, interpreted", figures)
