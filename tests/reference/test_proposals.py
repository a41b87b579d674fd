import pytest

from rpnkit import reference
from tests.cases import BUNDLED, assert_same_proposals, golden_names, read_case, shared


@pytest.mark.parametrize("path", BUNDLED, ids=lambda path: path.stem)
def test_the_reference_returns_each_frameworks_boxes(path):
    case = read_case(path)
    assert_same_proposals(reference.propose(case.spec, *case.inputs), case.upstream)


@pytest.mark.parametrize("name", golden_names())
def test_the_reference_matches_every_upstream_case(name):
    case = read_case(shared(f"golden/{name}"))
    assert_same_proposals(reference.propose(case.spec, *case.inputs), case.upstream)
