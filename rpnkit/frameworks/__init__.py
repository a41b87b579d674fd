"""Each framework's live models, checkpoints and configs, read into specs and plain networks.

Importing this package loads no framework, nor PyTorch: a spec or a config file needs neither.
"""

from rpnkit.frameworks.load import load_source
from rpnkit.frameworks.models import accelerate, adapt, is_supported
from rpnkit.frameworks.source import Source

__all__ = ["Source", "accelerate", "adapt", "is_supported", "load_source"]
