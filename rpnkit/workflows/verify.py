"""`verify`: check that a model returns its reference's boxes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from rpnkit.evaluate.data.samples import Data
from rpnkit.evaluate.parity import references, verification
from rpnkit.evaluate.progress import Progress, Silent
from rpnkit.files import StrPath, check_outputs
from rpnkit.report.schema import Report, verify_report
from rpnkit.report.writing import write_report
from rpnkit.runtime import load
from rpnkit.runtime.formats.sidecar import sidecar_path
from rpnkit.workflows.sources import Overrides, SourceLike, SourceOptions, name_of, require_file


def verify(
    model: StrPath,
    *,
    data: Data | None = None,
    reference: SourceLike | None = None,
    weights: StrPath | None = None,
    weights_key: str | None = None,
    set: Overrides | None = None,
    class_names: StrPath | Sequence[str] | None = None,
    bit_depth: int | None = None,
    save_reference: StrPath | None = None,
    dump: StrPath | None = None,
    batch_size: int | Sequence[int] | None = None,
    device: str | None = None,
    threads: int | None = None,
    json: StrPath | None = None,
    html: StrPath | None = None,
    progress: Progress | None = None,
    command: Sequence[str] = (),
) -> Report:
    """Compare an ONNX file or an engine with its reference. A wrong model gives a report whose `passed` is false.

    Args:
        data: photos or tensors, as files or folders, or photos as arrays.
        reference: a SOURCE, a live model, or a file that `save_reference` wrote.
        batch_size: what to verify besides batches of one and two.
    """
    require_file(model)
    progress = progress or Silent()
    options = SourceOptions(weights, set, class_names, weights_key=weights_key)
    name = None if reference is None else name_of(reference)
    if name is None or references.is_saved_reference(name):
        options.refuse("without --reference SOURCE")
    with load(model, device, threads) as loaded:
        open_source = partial(options.open, cast(SourceLike, reference), loaded.spec.kind != "detector", progress)
        opened = references.open_reference(loaded.spec, data, name, open_source, bit_depth)
        inputs = [model, sidecar_path(model), *options.files(reference), *opened.files]
        check_outputs([save_reference, json, html, dump and Path(dump, "0")], inputs)
        if save_reference is not None:
            cases = progress.track(opened.cases, "Saving the reference", opened.count)
            opened = references.save_reference(replace(opened, cases=cases), save_reference)
        parity = verification.verify(model, loaded, opened, batch_size, dump, threads, progress.track)
        report = verify_report(model, loaded, parity, command)
    progress.say(parity.summary())
    write_report(report, json, html)
    return report
