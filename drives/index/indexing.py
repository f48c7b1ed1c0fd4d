"""`roadscene index`: each source that is new or has changed becomes one part, here or across a Ray cluster."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from ...core.errors import RoadsceneError
from ...core.locks import LockedError, locked
from ...core.progress import track
from ...core.storage import PARTIAL, atomic, fingerprint, remove
from ...data import segments
from ...data.footage import by_kind
from ...data.images import is_image
from ...data.recordings.formats import parts_of
from ...data.timed_frame import Complain
from ...export.on_demand import ready
from ...models.manifest import ModelFolder
from ...runtime.settings import seconds_in
from ...train.settings import TeachSettings
from ..classify import FIRST_CAMERA, open_classifier
from .folder import FORMAT, IndexFolder, Record
from .rows import RowMaker, Source, printable

log = logging.getLogger(__name__)

IMAGES_A_PART = 1000
CORES_A_WORKER = 2


class Indexer:
    """Writes parts. On a cluster, each worker has one."""

    def __init__(self, folder: IndexFolder, backend: str) -> None:
        record = folder.record()
        classifier = open_classifier(ready(ModelFolder.named(record.model)), backend)
        self.folder, self._rows = folder, RowMaker(classifier, record, folder.frame_schema())

    def index(self, source: Source) -> list[str]:
        """Returns what could not be read. A source that gives nothing leaves no part, so it is tried again."""
        problems: list[str] = []
        name = part_name(source)
        tables = self._rows.tables(source, problems.append)
        if (first := next(tables, None)) is None:
            return problems
        with atomic(self.folder.path / name) as partial, pq.ParquetWriter(partial, first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
        return problems


def record_for(
    folder: IndexFolder, model: str | None, every: str | None, topics: list[str] | None, teacher: bool
) -> Record:
    """What is not given is as the index has it, or else the default."""
    before = folder.record() if folder.exists else None
    opened = ModelFolder.named(model or (before.model if before else "starter"))
    return Record(
        format=FORMAT,
        model=opened.starter_name or str(opened.path.resolve()),
        model_identity=opened.identity,
        schema=opened.schema,
        every_s=seconds_in(every) if every else before.every_s if before else 1.0,
        topics=sorted(topics or (before.topics if before else ())),
        teacher=TeachSettings().teacher if teacher else before.teacher if before else None,
    )


def index(
    files: Sequence[Path], folder: IndexFolder, record: Record, complain: Complain, backend: str, ray: bool
) -> int:
    """Returns how many sources were new."""
    folder.begin(record)
    try:
        with locked(folder.path / "_index.lock", wait_s=0):
            for leftover in folder.path.glob(f"{PARTIAL}*"):
                remove(leftover)
            sources = sources_of(files)
            new = [source for source in sources if not (folder.path / part_name(source)).exists()]
            try:
                results = (_on_a_cluster if ray else _here)(new, folder, backend) if new else ()
                for problems in track(results, len(new), "indexing"):
                    for problem in problems:
                        complain(problem)
            finally:
                _drop_outdated_rows(sources, folder)
                folder.gather_stretches()
            return len(new)
    except LockedError:
        raise RoadsceneError(f"another `index` is writing {folder.path}; wait for it to end") from None


def sources_of(files: Sequence[Path]) -> list[Source]:
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        by_folder[file.resolve().parent].append(file.resolve())
    sources = []
    for own in by_folder.values():
        images, videos, recordings = by_kind(own)
        sources += [Source((file,), FIRST_CAMERA) for file in recordings]
        for camera, its_videos in segments.by_camera(videos).items():
            sources += [Source((file,), camera or FIRST_CAMERA) for file in its_videos]
        if not segments.are_thumbnails(images, videos):
            starts = range(0, len(images), IMAGES_A_PART)
            sources += [Source(tuple(images[start : start + IMAGES_A_PART]), FIRST_CAMERA) for start in starts]
    return sources


def part_name(source: Source) -> str:
    """From what the source is, and then from its present content."""
    files = [part for file in source.files for part in (parts_of(file) if file.is_dir() else [file])]
    content = [(bytes(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return f"part-{_source_key(source)}-{fingerprint(content, source.camera)[:12]}.parquet"


def _source_key(source: Source) -> str:
    """A folder's images share one, since a new image can move all the others to another part."""
    first = source.files[0]
    return fingerprint(bytes(first.parent if is_image(first) else first), is_image(first))[:16]


def _drop_outdated_rows(sources: list[Source], folder: IndexFolder) -> None:
    """Those of each file that is in a newer part. A file that has gone, or was not named this time, keeps its rows."""
    current: set[str] = set()
    indexed: dict[str, set[str]] = defaultdict(set)
    for source in sources:
        if (folder.path / (name := part_name(source))).exists():
            current.add(name)
            indexed[_source_key(source)].update(map(printable, source.files))
    for part in folder.parts():
        key = part.name.split("-")[1]
        if part.name in current or key not in indexed:
            continue
        paths = pq.read_table(part, columns=["path"])["path"].to_pylist()
        is_kept = [path not in indexed[key] for path in paths]
        if all(is_kept):
            continue
        if any(is_kept):  # under a new name, since the old one stands for all of its files
            with atomic(folder.path / f"part-{key}-{fingerprint(part.name, is_kept)[:12]}.parquet") as partial:
                pq.write_table(pq.read_table(part).filter(is_kept), partial)
        remove(part)


def _here(sources: list[Source], folder: IndexFolder, backend: str) -> Iterator[list[str]]:
    indexer = Indexer(folder, backend)
    return (indexer.index(source) for source in sources)


def _on_a_cluster(sources: list[Source], folder: IndexFolder, backend: str) -> Iterator[list[str]]:
    """Every node must see the files, the model and the index at the same paths."""
    import ray as untyped_ray
    from ray.util import ActorPool

    ray: Any = untyped_ray
    try:
        ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise RoadsceneError("no Ray cluster was found; run `ray start`, or set RAY_ADDRESS") from error
    cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    each = max(min([CORES_A_WORKER, *(count for count in cores if count)]), 1)
    count = max(min(sum(own // each for own in cores), len(sources)), 1)
    worker = ray.remote(Indexer).options(num_cpus=each, max_restarts=2, max_task_retries=2)
    pool = ActorPool([worker.remote(IndexFolder(folder.path.resolve()), backend) for _ in range(count)])
    log.info("%d workers on %d nodes", count, len(cores))
    try:
        yield from pool.map_unordered(lambda actor, source: actor.index.remote(source), sources)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise RoadsceneError(f"a worker failed ({cause}); what is done is kept, so run this again") from error
