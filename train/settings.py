"""The trainer's config file."""

from typing import Literal

from ..core.settings import Count, Fraction, NonNegative, Positive, Settings, Whole

SWIN_B = "swin_base_patch4_window7_224.ms_in22k"

Selector = Literal["cal", "mixed", "random", "coreset", "learning_loss"]


class KaaSettings(Settings, frozen=True):
    cycles: Count = 100
    peak_rate: Positive = 5e-4
    distillation: Literal["none", "last", "all"] = "all"
    averaged_teacher: bool = True  # False saves the student
    performance_weight: bool = True
    freeze_trunk: bool = False


class RefineSettings(Settings, frozen=True):
    epochs: Count | None = None  # None suits the amount of data
    peak_rate: Positive = 1e-3
    focus: NonNegative = 1.0  # the focal loss's gamma
    budget: Count = 200  # images a round
    rounds: Count = 5
    selector: Selector = "mixed"


class TeachSettings(Settings, frozen=True):
    teacher: str = "google/siglip-base-patch16-224"
    every_s: Positive = 1.0  # between the frames that are taken from a video or a recording
    most_frames: Count = 5000  # taken from all of those together
    checks_per_class: Count = 5
    epochs: Count | None = None  # None suits the amount of data
    noisy: tuple[str, ...] = ()  # attributes whose real labels are often wrong; the teacher softens those
    points_for_recall: dict[str, NonNegative] = {}  # of accuracy that rare classes may cost, by attribute; else 2


class TrainSettings(Settings, frozen=True):
    arch: str = SWIN_B
    random_weights: bool = False
    projector_width: Count | None = None
    schema: dict[str, list[str]] = {}  # empty takes the attributes and classes from the data
    keep_undefined: bool = False
    ignore: tuple[str, ...] = ()  # columns that are no attributes
    terms: tuple[str, ...] = ()  # of the data, for the model to carry
    seed: Whole = 0
    batch_size: Count = 32
    weight_decay: Fraction = 0.05
    augment: bool = True
    cached_views: Whole = 0  # augmented copies of each image, where the trunk is frozen
    feature_cache: str | None = None  # a folder to keep trunk features in between runs
    save_every_s: NonNegative = 30
    kaa: KaaSettings = KaaSettings()
    refine: RefineSettings = RefineSettings()
    teach: TeachSettings = TeachSettings()
