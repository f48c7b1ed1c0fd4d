"""Images a second through the whole backbone, from JPEG files: the trainer's loop beside timm's plain one.

Swin-B on a GPU, where it has never run, and Swin-T on a CPU. It needs no data.
"""

import statistics
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import rig
import timm
import timm.data
import torch
from peers import ON_GPU
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from roadscene.data import rendered_drive
from roadscene.engines.timing import timed
from roadscene.models.backbone import new_network
from roadscene.models.schema import Schema
from roadscene.train import equations, machine
from roadscene.train.inputs import ImageFiles
from roadscene.train.loop import Pass, Trainer, shuffled

BATCH, ROUNDS = 32, 4
ARCH, IMAGES = (rig.SWIN_B, 3200) if ON_GPU else (rig.SWIN_T, 64)


def ours(paths: list[Path]) -> Callable[[], object]:
    network = new_network(ARCH, Schema.of({"road": ["a", "b"]}), pretrained=False).train()
    trainer, labels = Trainer(network, 1e-4, 0.05), torch.zeros(BATCH, 1, dtype=torch.long, device=machine.device())
    part = Pass("timed", shuffled(np.arange(len(paths)), BATCH, 0), 0, (0, 1))
    return lambda: trainer.run(
        ImageFiles(paths, 224, augment=True),
        part,
        lambda out, *_: equations.focal_loss(out.logits, labels, [2], 0).mean(),
    )


def plain(folder: Path) -> Callable[[], object]:
    model = timm.create_model(ARCH, num_classes=2).to(machine.device()).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0.05)
    transform = timm.data.create_transform(224, is_training=True, color_jitter=None)
    images = ImageFolder(folder, transform, loader=Image.open)
    on_gpu = {"num_workers": 8, "pin_memory": True, "multiprocessing_context": "fork"} if ON_GPU else {}
    loader = DataLoader(images, BATCH, shuffle=True, **on_gpu)

    def epoch() -> float:
        for batch, labels in loader:
            with machine.mixed_precision():
                loss = torch.nn.functional.cross_entropy(model(batch.to(machine.device())), labels.to(machine.device()))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return epoch


if __name__ == "__main__":
    rig.arguments(__doc__, data=False)
    (folder := rig.WORK / "timed-images" / "a").mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.jpg" for number in range(IMAGES)]
    for number, path in enumerate(paths):
        cv2.imwrite(str(path), cv2.resize(rendered_drive.render(number % rendered_drive.DURATION_S), (1280, 720)))
    loops = {"roadscene": ours(paths), "timm": plain(folder.parent)}
    rounds = [{name: timed(loop, 1)[0] for name, loop in loops.items()} for _ in range(1 + ROUNDS)][1:]
    rates = {name: 1000 * IMAGES / statistics.median(times[name] for times in rounds) for name in loops}
    rig.record("speed_more", "training", rates)
