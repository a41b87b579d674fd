"""Each model is run once a photo. Faults are planted in its stored rows, so that a thousand verdicts are cheap."""

from dataclasses import dataclass, replace

import numpy as np

from rpnkit.evaluate.data.samples import find_data
from rpnkit.evaluate.parity.first_stage import Rounded
from rpnkit.evaluate.parity.matching import Rows
from rpnkit.evaluate.parity.references import Reference, live_reference, save_reference
from rpnkit.evaluate.parity.tolerances import tolerance_for
from rpnkit.evaluate.parity.verdict import Tally
from rpnkit.frameworks import load_source
from rpnkit.runtime import load
from tests.evaluate.parity.faults import FAULTS, SCOPES, few_confident, plant


@dataclass
class Stored:
    """A model's references, `live` and `saved`, with the cases of each computed or read once."""

    live: Reference
    saved: Reference

    @classmethod
    def of(cls, model, data, path):
        source = load_source(model)
        live = live_reference(source.spec, find_data(data, source.spec), source, "the model")
        live = replace(live, cases=list(live.cases))
        saved = save_reference(live, path)
        return cls(live, replace(saved, cases=list(saved.cases)))

    @property
    def photos(self):
        return [case.sample.photo for case in self.live.cases]

    def run_file(self, path):
        with load(path, threads=1) as model:
            return [Rows.from_detections(found) for found in model.detect(self.photos)]

    def run_as_tf32(self):
        with Rounded():
            return [Rows.from_detections(self.live.source.detect(photo)) for photo in self.photos]


def judged(reference, arithmetic, found, chosen=None):
    """The closed tally of those images. It stops at a difference with no excuse, which no later image could undo."""
    tally = Tally(reference.spec, tolerance_for(arithmetic, reference.cases[0].rounding))
    for image in range(len(found)) if chosen is None else chosen:
        tally.add(reference.cases[image].examples[0], found[image])
        if tally.failures:
            break
    tally.close()
    return tally


def planted_faults(reference, arithmetic, found):
    """Whether each fault passes, by its name: in every scope, on all its rows and on three confident ones."""
    size, sizes = 0.1 if arithmetic == "fp32" else 1, [case.sample.photo.shape[:2] for case in reference.cases]
    passes = {}
    for scope, pick in SCOPES.items():
        picks = list(map(pick, found, sizes))
        for seed, (name, fault) in enumerate(FAULTS.items()):
            for extent, picked in (("all", picks), ("three", few_confident(found, picks, 3, seed))):
                if changed := [image for image, rows in enumerate(picked) if rows.any()]:
                    order = [*changed, *np.setdiff1d(range(len(found)), changed)]
                    wrong = plant(fault, found, picked, size)
                    passes[f"{name}: {scope}, {extent}"] = not judged(reference, arithmetic, wrong, order).failures
    return passes
