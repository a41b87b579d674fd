"""Which engines `deploy` can build on this machine, for which shapes, and which of them it keeps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rpnkit.errors import InputError, RequirementError
from rpnkit.evaluate.speed.workload import Shapes
from rpnkit.plugins.lowerings import LOWERINGS, refusal
from rpnkit.plugins.profiles import Profile, make_profile
from rpnkit.plugins.toolkit import find_toolkit
from rpnkit.report.schema import ModelReport
from rpnkit.runtime.backends.cuda import find_gpu
from rpnkit.runtime.formats.sidecar import format_shape
from rpnkit.runtime.preprocessing import Size
from rpnkit.spec import ModelSpec


@dataclass(frozen=True)
class EngineOptions:
    lowering: str | None = None  # by default, each
    shapes: Sequence[str] = ()
    image_size: str | Size | None = None
    max_batch: int | None = None

    def profile(self, spec: ModelSpec) -> Profile:
        return make_profile(spec, self.shapes, self.image_size, self.max_batch)

    def lacks_size(self, spec: ModelSpec) -> bool:
        """An end-to-end engine is built for one size of photo."""
        return spec.end_to_end and not (self.shapes or self.image_size)

    def widened(self, spec: ModelSpec, data: Sequence[Shapes]) -> "EngineOptions":
        """With no sizes given, the default range, grown to hold the `data`."""
        if self.lacks_size(spec):
            sizes = {shapes["photos"][1:3] for shapes in data}
            return replace(self, image_size=format_shape(sizes.pop())) if len(sizes) == 1 else self
        profile = self.profile(spec)
        if self.shapes or self.image_size or self.max_batch or not any(_outside(profile, shapes) for shapes in data):
            return self
        ends = [{name: getattr(bounds, end) for name, bounds in profile.items()} for end in ("min", "max")]
        listed = [*ends, *data, *data]  # twice, so that the middle one, which is tuned for, is the data's
        return replace(
            self, shapes=[f"{name}:{format_shape(shape)}" for shapes in listed for name, shape in shapes.items()]
        )


def check_fits(profile: Profile, data: dict[str, Shapes]) -> None:
    """Raise unless the engines will take each of the `data`, by name."""
    for name, shapes in data.items():
        if wrong := _outside(profile, shapes):
            found, low, high = map(format_shape, (shapes[wrong], profile[wrong].min, profile[wrong].max))
            raise InputError(
                f"{name} gives {wrong} as {found}, outside the engines' range of {low} to {high}, so they could not "
                "be verified on it. Change --image-size, --shape or --max-batch, or give data of that size."
            )


def _outside(profile: Profile, shapes: Shapes) -> str | None:
    return next((name for name, shape in shapes.items() if not profile[name].holds(shape)), None)


def obstacles(spec: ModelSpec, wanted: str | None, flattened: bool, gpu: int | None) -> dict[str, str | None]:
    """Why each lowering cannot be built here, or None.

    The plainest comes first, because a fault in a plugin would spoil the GPU's context for the engines after it.
    """
    if wanted and (reason := refusal(spec, wanted)):
        raise InputError(reason)
    lowerings = [wanted] if wanted else LOWERINGS[::-1]
    if flattened:
        return dict.fromkeys(lowerings, "The file is flattened, so it cannot be lowered. Export it without --inline.")
    try:
        toolkit = find_toolkit(gpu)
    except RequirementError as error:
        return dict.fromkeys(lowerings, str(error))
    return {lowering: toolkit.refusal(lowering) or refusal(spec, lowering) for lowering in lowerings}


def why_no_gpu(index: int) -> str | None:
    try:
        find_gpu(index)
    except RequirementError as error:
        return str(error)
    return None


def choose(engines: Sequence[ModelReport]) -> ModelReport | None:
    """The fastest at the smallest batch, among those that passed."""
    passed = [engine for engine in engines if engine.parity and engine.parity.passed and engine.latency]
    return min(passed, key=lambda engine: engine.latency[0].p50_ms, default=None)
