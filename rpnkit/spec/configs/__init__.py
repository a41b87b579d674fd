"""Spec files and each framework's config files, read into a `ProposalSpec`."""

from rpnkit.spec.configs.loading import load_yaml
from rpnkit.spec.configs.overrides import parse_overrides
from rpnkit.spec.configs.python_files import python_dialect
from rpnkit.spec.configs.reading import proposals_of, read_spec, recognise

__all__ = ["load_yaml", "parse_overrides", "proposals_of", "python_dialect", "read_spec", "recognise"]
