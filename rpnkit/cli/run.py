"""`rpnkit run`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, TypedDict

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from rpnkit.cli.console import note, track
from rpnkit.cli.options import BitDepth, Device, MinScore, ModelArgument
from rpnkit.errors import InputError
from rpnkit.files import check_outputs

_LOCAL = "local"


class _Options(TypedDict):
    """What is done to each photo, here or on Ray."""

    batch_size: int | None
    draw: str | None
    min_score: float | None
    bit_depth: int | None


class RunCommand(TyperCommand):
    """Lets `--ray` stand alone, since the parser has no options whose value may be left out."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        pairs = pairwise([*args, "-"])
        spelled = [f"--ray={_LOCAL}" if word == "--ray" and after.startswith("-") else word for word, after in pairs]
        return super().parse_args(context, spelled)


def run(
    model: ModelArgument,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Photos, or folders of them.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="RESULTS.json", help="The COCO results; with --ray, a folder of shards.")
    ],
    batch_size: Annotated[
        int | None, Option("--batch-size", metavar="N", min=1, help="Changes the speed only, never the results.")
    ] = None,
    draw: Annotated[str | None, Option("--draw", metavar="DIR", help="Also draw each photo's detections.")] = None,
    min_score: MinScore = None,
    bit_depth: BitDepth = None,
    device: Device = None,
    ray: Annotated[
        str | None, Option("--ray", metavar="[ADDRESS]", help="Spread the work over Ray: a local one, or that cluster.")
    ] = None,
) -> None:
    """Detect objects in photos, and write COCO results."""
    options = _Options(batch_size=batch_size, draw=draw, min_score=min_score, bit_depth=bit_depth)
    if ray is None:
        failures = _run_here(model, paths, output, options, device)
    else:
        failures = _run_on_ray(model, paths, output, options, device, None if ray == _LOCAL else ray)
    if failures:
        note(f"Error: {failures:,} photo(s), named above, have no results. The others' are in {output}.")
        raise Exit(2)


def _run_here(path: Path, paths: list[str], output: str, options: _Options, device: str | None) -> int:
    from rpnkit.runtime.formats.sidecar import sidecar_path
    from rpnkit.runtime.jobs.drawing import drawing_path
    from rpnkit.runtime.jobs.pipeline import detect_photos, load_for_photos
    from rpnkit.runtime.jobs.results import Row, image_ids, write_results
    from rpnkit.runtime.photos import find_photos

    if uri := next((word for word in (*paths, output) if "://" in word), None):
        raise InputError(f"{uri} is not on this machine. Add --ray, which reads and writes such paths.")
    photos, draw = find_photos(paths), options["draw"]
    ids = image_ids([photo.name for photo in photos])
    photos = [replace(photo, image_id=image_id) for photo, image_id in zip(photos, ids, strict=True)]
    drawings = [drawing_path(draw, photo.name) for photo in photos] if draw is not None else []
    files = (photo.path for photo in photos if isinstance(photo.path, Path))
    check_outputs([output, *drawings], [path, sidecar_path(path), *files])
    failures = 0

    def rows() -> Iterator[list[Row]]:
        nonlocal failures
        for result in track(detect_photos(model, photos, **options), "Detecting", len(photos)):
            if result.error:
                note(result.error)
                failures += 1
            yield result.rows
        if failures == len(photos):
            raise InputError(f"No photo has results, so {output} was not written.")

    with load_for_photos(path, device, len(photos)) as model:
        start = time.perf_counter()
        count = write_results(output, rows())
    done, seconds = len(photos) - failures, time.perf_counter() - start
    print(
        f"Wrote {output}: {count:,} detections in {done:,} photo(s), {done / seconds:.1f} a second on {model.device}."
    )
    return failures


def _run_on_ray(
    model: Path, paths: list[str], output: str, options: _Options, device: str | None, address: str | None
) -> int:
    from rpnkit.runtime.scale_out.job import run_on_ray

    if address and Path(address).exists():
        raise InputError(f"--ray took the path {address} for a cluster's address. Put --ray after the photos.")
    summary = run_on_ray(
        model,
        paths,
        output,
        address=address,
        device=device,
        progress=lambda done, total: note(f"{done:,} of {total:,} shards done"),
        **options,
    )
    for error in summary.errors:
        note(error)
    print(
        f"Wrote {output}: {summary.detections:,} detections in {summary.photos:,} photo(s), "
        f"in {summary.shards:,} shard(s), of which {summary.resumed:,} were there already."
    )
    return len(summary.errors)
