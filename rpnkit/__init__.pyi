from rpnkit import export, frameworks, kernels, plugins, reference, runtime, spec
from rpnkit.errors import RpnkitError
from rpnkit.frameworks import accelerate
from rpnkit.spec import ProposalSpec
from rpnkit.workflows.bench import bench
from rpnkit.workflows.deploy import deploy
from rpnkit.workflows.eval import evaluate as eval
from rpnkit.workflows.verify import verify

__all__ = [
    "ProposalSpec",
    "RpnkitError",
    "accelerate",
    "bench",
    "deploy",
    "eval",
    "export",
    "frameworks",
    "kernels",
    "plugins",
    "reference",
    "runtime",
    "spec",
    "verify",
]
__version__: str
