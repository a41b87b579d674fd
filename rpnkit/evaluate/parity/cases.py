"""What a model is compared with: the user's data, and the reference's answer for each image."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rpnkit.errors import InputError
from rpnkit.evaluate.data.samples import Sample
from rpnkit.evaluate.data.tensor_files import Array
from rpnkit.evaluate.parity.matching import Rows
from rpnkit.evaluate.parity.near_misses import NearMisses
from rpnkit.evaluate.parity.replay import Candidates
from rpnkit.evaluate.parity.tolerances import Rounding
from rpnkit.frameworks.source import Source
from rpnkit.spec import ModelSpec


@dataclass(frozen=True)
class Answer:
    """The reference's result for one image. A post-processor's has `candidates`; a network's has `near_misses`."""

    rows: Rows
    candidates: Candidates | None = None
    decoded: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)  # extra outputs, by the framework's code
    near_misses: Callable[[], NearMisses] | None = None


@dataclass(frozen=True)
class Example:
    """One image of a sample, with its answer."""

    sample: Sample
    index: int
    answer: Answer
    name: str

    @property
    def inputs(self) -> dict[str, Array]:
        return self.sample.inputs_of(self.index)


@dataclass(frozen=True)
class Case:
    """A sample with an answer for each of its images. A saved reference of format 1 has no `rounding`."""

    sample: Sample
    answers: list[Answer]
    rounding: Rounding | None

    @property
    def examples(self) -> list[Example]:
        suffixes = [f"[{index}]" for index in range(len(self.answers))] if len(self.answers) > 1 else [""]
        return [
            Example(self.sample, index, answer, self.sample.name + suffixes[index])
            for index, answer in enumerate(self.answers)
        ]


@dataclass(frozen=True)
class Cases:
    """Each pass computes or reads them again, one at a time."""

    start: Callable[[], Iterator[Case]]

    def __iter__(self) -> Iterator[Case]:
        return self.start()


@dataclass(frozen=True)
class Reference:
    """A saved reference has no `source`."""

    spec: ModelSpec
    description: str
    cases: Iterable[Case]
    count: int
    source: Source | None = None
    files: Sequence[Path] = ()  # that it is read from, besides its source's


def refuse_empty(boxes: int, images: int) -> None:
    if not boxes:
        raise InputError(
            f"The reference finds nothing in the {images} image(s) given, so agreement would prove nothing. "
            "Give data in which it finds boxes."
        )
