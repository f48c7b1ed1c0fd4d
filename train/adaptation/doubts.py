"""Labels that everything else contradicts: the model, the teacher, and the other origins."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

FEWEST_FRAMES, FEWEST_GROUPS = 10, 4  # with fewer, the model may simply be wrong about one scene
FEWEST_FOR_A_WITNESS = 5
MOST_FOR_THE_TEACHER = 40
MOST, SOME = 0.5, 0.2  # shares of a batch


class Statement(NamedTuple):
    """What one label says of one attribute of one frame."""

    frame: int
    group: str
    attribute: str
    name: str  # of the class
    batch: int
    origin: str
    source: str


class Opinion(NamedTuple):
    name: str  # of the class
    is_sure: bool


Opinions = Mapping[int, Mapping[str, Opinion]]  # by frame and attribute
AskTeacher = Callable[[list[int]], Opinions]


class Doubt(NamedTuple):
    batches: list[int]
    source: str
    attribute: str
    frames: int
    share: float  # on which the model says otherwise
    witnesses: list[str]  # who else does
    sure_share: float  # on which the model is sure of that

    @property
    def is_suspect(self) -> bool:
        return self.sure_share >= MOST

    def __str__(self) -> str:
        others = f", and {' and '.join(self.witnesses)} too" if self.witnesses else ""
        return (
            f"the {self.frames} labels of {self.attribute} from {self.source} contradict the model on "
            f"{self.share:.0%} of their frames{others}"
        )


def find_doubts(
    new: Sequence[Statement], everything: Sequence[Statement], model: Opinions, ask_teacher: AskTeacher | None
) -> list[Doubt]:
    """Worst first. Each batch is judged, and then each origin's small batches together, as a sensor gives them."""
    said: dict[tuple[int, str], list[Statement]] = defaultdict(list)
    for statement in everything:
        said[statement.frame, statement.attribute].append(statement)
    judged = [statement for statement in new if statement.frame in model]

    def doubts_in(statements: list[Statement], unit: Callable[[Statement], object]) -> Iterator[Doubt]:
        units: dict[object, list[Statement]] = defaultdict(list)
        for statement in statements:
            units[unit(statement), statement.attribute].append(statement)
        for own in units.values():
            is_enough = len(own) >= FEWEST_FRAMES and len({statement.group for statement in own}) >= FEWEST_GROUPS
            if is_enough and (doubt := _doubt(own, said, model, ask_teacher)):
                yield doubt

    doubts = list(doubts_in(judged, lambda statement: statement.batch))
    groups_of_batch = defaultdict(set)
    for statement in judged:
        groups_of_batch[statement.batch].add(statement.group)
    small = [statement for statement in judged if len(groups_of_batch[statement.batch]) < FEWEST_GROUPS]
    doubts += doubts_in(small, lambda statement: (statement.origin, statement.name))
    return sorted(doubts, key=lambda doubt: -doubt.share)


def _doubt(
    own: list[Statement],
    said: Mapping[tuple[int, str], list[Statement]],
    model: Opinions,
    ask_teacher: AskTeacher | None,
) -> Doubt | None:
    attribute, origin = own[0].attribute, own[0].origin
    opposed = [statement for statement in own if model[statement.frame][attribute].name != statement.name]
    surely_opposed = [statement for statement in opposed if model[statement.frame][attribute].is_sure]
    if len(opposed) < SOME * len(own):
        return None

    agreements: dict[str, list[bool]] = {}  # by witness
    if len(opposed) >= MOST * len(own):
        others = ((mine, other) for mine in own for other in said[mine.frame, attribute] if other.origin != origin)
        agreements["other origins"] = [mine.name == other.name for mine, other in others]
        if ask_teacher:
            sample = own[:: -(-len(own) // MOST_FOR_THE_TEACHER)]
            teacher = ask_teacher([statement.frame for statement in sample])
            opinions = ((statement, teacher.get(statement.frame, {}).get(attribute)) for statement in sample)
            agreements["the teacher"] = [mine.name == its.name for mine, its in opinions if its and its.is_sure]
    support = {
        name: sum(votes) / len(votes) for name, votes in agreements.items() if len(votes) >= FEWEST_FOR_A_WITNESS
    }
    if any(share >= MOST for share in support.values()):
        return None

    batches = sorted({statement.batch for statement in own})
    mostly_opposed = [
        batch
        for batch in batches
        if sum(s.batch == batch for s in opposed) >= MOST * sum(s.batch == batch for s in own)
    ]
    sure_share = len(surely_opposed) / len(own)
    return Doubt(
        mostly_opposed or batches,
        own[0].source,
        attribute,
        len(own),
        len(opposed) / len(own),
        list(support),
        sure_share,
    )
