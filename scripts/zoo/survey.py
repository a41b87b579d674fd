"""Every config, as far as building its steps."""

import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch

from rpnkit.errors import InputError, RequirementError
from rpnkit.frameworks import load_source


@dataclass(frozen=True)
class Outcome:
    config: Path
    is_published: bool  # its trained weights are
    verdict: str  # the kind of model that it gives, "refused" or "crashed"
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.verdict:9}{self.config.parent.name}/{self.config.name} {self.reason}"


def survey(configs: Mapping[Path, bool]) -> Iterator[Outcome]:
    for config, is_published in configs.items():
        try:
            with _weights_left_empty():
                verdict, reason = load_source(config, random_weights=True).spec.kind, ""
        except (InputError, RequirementError) as error:
            verdict, reason = "refused", str(error).replace(str(config), "it")
        except Exception:
            verdict, reason = "crashed", traceback.format_exc()
        yield Outcome(config, is_published, verdict, reason)


def summary(outcomes: Sequence[Outcome]) -> str:
    every = Counter(outcome.verdict for outcome in outcomes)
    published = Counter(outcome.verdict for outcome in outcomes if outcome.is_published)
    rows = [(verdict, every[verdict], published[verdict]) for verdict in ("detector", "proposer", "refused", "crashed")]
    rows = [("", "Configs", "With published weights"), ("---",) * 3, *rows, ("all", every.total(), published.total())]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


@contextmanager
def _weights_left_empty() -> Iterator[None]:
    """Filling them would take most of the time, and reading the steps never looks at them."""
    with ExitStack() as stack:
        for name in ("uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "kaiming_normal_", "xavier_uniform_"):
            stack.enter_context(patch.object(torch.nn.init, name, lambda tensor, *_, **__: tensor))
        yield
