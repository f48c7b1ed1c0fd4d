"""`train`, `refine` and `teach`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.errors import RoadsceneError
from .options import DATA_HELP, Config, Out, Topics

Seed = Annotated[int | None, Option(help="The same seed gives the same model.")]
RandomWeights = Annotated[bool, Option("--random-weights", help="Do not load the backbone's ImageNet weights.")]
Ignore = Annotated[list[str] | None, Option(metavar="COLUMN", help="A column of the tables that is no attribute.")]
Terms = Annotated[list[str] | None, Option(metavar="TEXT", help="The data's terms of use, for the model to carry.")]


def train(
    data: Annotated[list[Path], Argument(help=DATA_HELP)],
    out: Out,
    arch: Annotated[str | None, Option(metavar="NAME", help="A Swin (Swin-B by default), or a MODEL.")] = None,
    cycles: Annotated[int | None, Option(metavar="N", help="Passes over every data set; 100 by default.")] = None,
    freeze_trunk: Annotated[
        bool, Option("--freeze-trunk", help="Train the tip alone, which a CPU can afford.")
    ] = False,
    random_weights: RandomWeights = False,
    ignore: Ignore = None,
    terms: Terms = None,
    seed: Seed = None,
    config: Config = None,
) -> None:
    """Train one model from several data sets, with KAA. Run it again to resume."""
    from ..core.settings import load_settings, overridden
    from ..train.settings import TrainSettings

    settings = overridden(load_settings(TrainSettings, config), ignore=ignore or None, terms=terms or None)
    kaa_settings = overridden(settings.kaa, cycles=cycles, freeze_trunk=freeze_trunk or None)
    settings = overridden(settings, arch=arch, seed=seed, random_weights=random_weights or None, kaa=kaa_settings)

    from ..train import kaa

    kaa.train(data, out, settings)


def refine(
    model: Annotated[str, Argument(metavar="MODEL|ARCH", help="A model to start from, or a Swin's name or folder.")],
    out: Out,
    data: Annotated[list[Path] | None, Argument(help=DATA_HELP)] = None,
    pool: Annotated[Path | None, Option(metavar="DATA", help="Images to choose from for labelling.")] = None,
    targets: Annotated[Path | None, Option(metavar="DATA", help="Unlabelled images from the deployment.")] = None,
    budget: Annotated[int | None, Option(metavar="N", help="Images to label a round; 200 by default.")] = None,
    rounds: Annotated[int | None, Option(metavar="N", help="5 by default.")] = None,
    selector: Annotated[
        str | None, Option(metavar="NAME", help="mixed, cal, coreset, learning_loss or random.")
    ] = None,
    oracle: Annotated[Path | None, Option(metavar="DATA", help="Labels that stand in for the person.")] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="By default it suits the amount of data.")] = None,
    random_weights: RandomWeights = False,
    ignore: Ignore = None,
    terms: Terms = None,
    seed: Seed = None,
    config: Config = None,
) -> None:
    """Fine-tune on all attributes at once. With a pool, choose the images to label too (CAL)."""
    from ..core.settings import load_settings, overridden
    from ..train.settings import TrainSettings

    if not (pool and targets) and any(given is not None for given in (pool, targets, budget, rounds, selector, oracle)):
        raise RoadsceneError("choosing images to label needs both --pool and --targets")
    settings = overridden(load_settings(TrainSettings, config), ignore=ignore or None, terms=terms or None)
    rest = overridden(settings.refine, budget=budget, rounds=rounds, selector=selector, epochs=epochs)
    settings = overridden(settings, seed=seed, random_weights=random_weights or None, refine=rest)

    from ..train import refine

    acquisition = refine.Acquisition(pool, targets, oracle) if pool and targets else None
    refine.refine(model, data or [], out, settings, acquisition)


def teach(
    words: Annotated[Path, Argument(help="A TOML file that describes each new attribute's classes.")],
    images: Annotated[list[Path], Option(metavar="DATA...", help="Unlabelled images, videos or recordings.")],
    out: Out,
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="The model to add to, or a Swin's name to start afresh.")
    ] = "starter",
    labelled: Annotated[
        list[Path] | None, Option(metavar="DATA...", help="A few real labels, in place of the table to check.")
    ] = None,
    topic: Topics = None,
    epochs: Annotated[int | None, Option(metavar="N", help="By default it suits the amount of data.")] = None,
    ignore: Ignore = None,
    terms: Terms = None,
    seed: Seed = None,
    config: Config = None,
) -> None:
    """Add attributes that are described in words, from unlabelled footage and a few checked labels."""
    from ..core.settings import load_settings, overridden
    from ..train.settings import TrainSettings
    from ..train.teaching.words import read_words

    settings = overridden(load_settings(TrainSettings, config), ignore=ignore or None, terms=terms or None, seed=seed)
    settings = overridden(settings, teach=overridden(settings.teach, epochs=epochs))
    described = read_words(words)

    from ..train.teaching import teach as teaching

    teaching.teach(described, images, out, model, labelled or [], settings, topic or ())
