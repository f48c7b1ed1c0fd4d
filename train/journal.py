"""What a run leaves as it goes: its curves, and the state that lets it resume."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..core.errors import RoadsceneError
from ..core.storage import atomic
from . import machine
from .loop import Trainer

log = logging.getLogger(__name__)

Curves = list[dict[str, float]]  # by epoch or cycle; a name is `PANEL/LINE`


class Journal:
    """`run` names the data and settings: a saved state is resumed only by the run that wrote it.

    Without `out` it draws and logs nothing.
    """

    def __init__(self, out: Path | None, state: Path, run: str, save_every_s: float) -> None:
        self.out, self.state, self.run, self.save_every_s = out, state, run, save_every_s
        self.curves: Curves = []
        self._saved_at = time.monotonic()

    def resume(self, trainer: Trainer, extra: Sequence[Tensor] = ()) -> int:
        """Restores the trainer and the `extra` tensors in place. Returns how many epochs were done."""
        if not self.state.exists():
            return 0
        with safe_open(self.state, "pt") as file:
            header = file.metadata()
        if header["run"] != self.run:
            raise RoadsceneError(
                f"{self.state} is from an unfinished run with other data or settings; "
                "repeat that command, choose another --out, or remove the file"
            )
        stored = load_file(self.state, str(machine.device()))
        for name, tensor in _tensors(trainer, extra).items():
            tensor.data.copy_(stored.pop(name))
        for key, value in stored.items():
            name, _, slot = key.partition(":")
            trainer.optimizer.state[trainer.parameters[name]][slot] = value.clone()
        trainer.scaler.load_state_dict(msgspec.json.decode(header["scaler"]))
        self.curves = msgspec.json.decode(header["curves"], type=Curves)
        log.info("resuming after %d of the run's passes", len(self.curves))
        return len(self.curves)

    def record(self, title: str, values: dict[str, float], trainer: Trainer, extra: Sequence[Tensor] = ()) -> None:
        self.curves.append(values)
        if machine.rank() != 0:
            return
        if time.monotonic() - self._saved_at >= self.save_every_s:
            self._save(trainer, extra)
        if self.out is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(self.out / "tensorboard", filename_suffix=f".{len(self.curves)}") as board:
            for name, value in values.items():
                board.add_scalar(name, value, len(self.curves))
        shown = (f"{name} {value:.3f}" for name, value in values.items() if name.startswith(("loss", "validation")))
        log.info("%s: %s", title, ", ".join(shown))

    def _save(self, trainer: Trainer, extra: Sequence[Tensor]) -> None:
        tensors = _tensors(trainer, extra)
        for name, parameter in trainer.parameters.items():
            tensors |= {f"{name}:{slot}": value for slot, value in trainer.optimizer.state.get(parameter, {}).items()}
        header = {"curves": self.curves, "scaler": trainer.scaler.state_dict()}
        with atomic(self.state) as partial:
            save_file(
                tensors, partial, {k: msgspec.json.encode(v).decode() for k, v in header.items()} | {"run": self.run}
            )
        self._saved_at = time.monotonic()


def _tensors(trainer: Trainer, extra: Sequence[Tensor]) -> dict[str, Tensor]:
    return {**trainer.parameters, **{f"extra.{index}": tensor for index, tensor in enumerate(extra)}}


def plot_curves(curves: Curves, unit: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    names = list(dict.fromkeys(name for values in curves for name in values))
    panels = list(dict.fromkeys(name.partition("/")[0] for name in names))
    figure = Figure(figsize=(4 * len(panels), 3.4), layout="constrained")
    axes = dict(zip(panels, figure.subplots(1, len(panels), squeeze=False)[0]))
    for name in names:
        panel, _, line = name.partition("/")
        points = [(step, values[name]) for step, values in enumerate(curves, 1) if name in values]
        axes[panel].plot(*zip(*points), marker=".", label=line)
    for panel, plot in axes.items():
        plot.set(title=panel.replace("_", " "), xlabel=unit)
        plot.xaxis.set_major_locator(MaxNLocator(integer=True))
        plot.legend(fontsize="small")
    with atomic(path) as partial:
        figure.savefig(partial, dpi=110)
