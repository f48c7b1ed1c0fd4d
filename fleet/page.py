"""The fleet as one HTML page, which needs no server and fetches nothing."""

import time
from pathlib import Path

import jinja2

from ..core.storage import write_atomic
from .ranking import PLOTTED_DAYS, RECENT_DAYS, Fleet

PLOT_HEIGHT, DAY_WIDTH, HIGHEST_PLOTTED = 30, 4, 3.0


def write_page(fleet: Fleet, out: Path) -> None:
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(), autoescape=True)
    page = template.render(
        fleet=fleet,
        recent_days=RECENT_DAYS,
        plot={"width": DAY_WIDTH * PLOTTED_DAYS, "height": PLOT_HEIGHT, "unfamiliar": PLOT_HEIGHT - _height(1.0)},
        bars=_bars,
        date=lambda unix_seconds: time.strftime("%Y-%m-%d", time.gmtime(unix_seconds)),
    )
    write_atomic(out.absolute(), page.encode())


def _bars(drift_by_day: dict[str, float]) -> str:
    """An SVG path, with the latest day on the right."""
    first = PLOTTED_DAYS - len(drift_by_day)
    days = enumerate(drift_by_day.values(), first)
    return "".join(f"M{DAY_WIDTH * (day + 0.5):g} {PLOT_HEIGHT}v-{_height(drift):.1f}" for day, drift in days)


def _height(drift: float) -> float:
    return PLOT_HEIGHT * min(drift / HIGHEST_PLOTTED, 1)
