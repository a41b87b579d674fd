"""`verify`: check that a model returns its reference's boxes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rpnkit.errors import InputError
from rpnkit.evaluate.data.samples import Data
from rpnkit.evaluate.parity import references, verification
from rpnkit.evaluate.progress import Progress, Silent
from rpnkit.files import StrPath, check_outputs
from rpnkit.frameworks import load_source
from rpnkit.report.schema import Report, verify_report
from rpnkit.report.writing import write_report
from rpnkit.runtime import load
from rpnkit.runtime.formats.sidecar import sidecar_path


def verify(
    model: StrPath,
    *,
    data: Data | None = None,
    reference: Any = None,
    weights: StrPath | None = None,
    set: Mapping[str, Any] | None = None,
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
    progress = progress or Silent()
    name = os.fspath(reference) if isinstance(reference, str | os.PathLike) else None
    if reference is not None and name is None:
        name = f"the given {type(reference).__name__}"
    elif name is None or references.is_saved_reference(name):
        options = {"--weights": weights, "--set": set, "--class-names": class_names}
        if given := [option for option, value in options.items() if value]:
            raise InputError(f"{' and '.join(given)} cannot be used without --reference SOURCE.")
    with load(model, device, threads) as loaded:
        source = partial(load_source, reference, weights, set, class_names, loaded.spec.kind != "detector")
        opened = references.open_reference(loaded.spec, data, name, source, bit_depth)
        named = [os.fspath(path) for path in (reference, weights, class_names) if isinstance(path, str | os.PathLike)]
        modules = [path.rpartition(":")[0] for path in named]  # of FILE.py:function
        outputs = [save_reference, json, html, dump and Path(dump, "0")]
        check_outputs(outputs, [model, sidecar_path(model), *named, *modules, *opened.files])
        if save_reference is not None:
            cases = progress.track(opened.cases, "Saving the reference", opened.count)
            opened = references.save_reference(replace(opened, cases=cases), save_reference)
        parity = verification.verify(model, loaded, opened, batch_size, dump, threads, progress.track)
        report = verify_report(model, loaded, parity, command)
    progress.say(parity.summary())
    write_report(report, json, html)
    return report
