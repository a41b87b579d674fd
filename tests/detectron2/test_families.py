"""Each family once, beside detectron2's own inference: the reference, `accelerate` and the exported file."""

import pytest

import rpnkit
from rpnkit import runtime
from rpnkit.export import to_onnx
from rpnkit.frameworks import load_source
from support.comparing import assert_match, through_the_reference
from tests.detectron2.small import (
    FAMILIES,
    LAZY_FAMILIES,
    as_found,
    assert_same,
    instances,
    on_a_cpu,
    photos,
    predictor,
    write_files,
)

OTHERS = [name for name in (*FAMILIES, *LAZY_FAMILIES) if name != "mask"]  # which test_detectron2.py covers


@pytest.fixture(scope="module", params=OTHERS)
def files(request, tmp_path_factory):
    return write_files(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def truth(files):
    return instances(on_a_cpu(predictor(*files)), photos())


def test_the_source_and_its_reference_give_detectron2s_results(files, truth):
    source = load_source(*files)
    assert_same([source.detect(photos()[0])], truth[:1])
    assert_match([through_the_reference(source, photos()[1])], [as_found(truth[1])], 1, pixels=0.05, score=1e-4)


def test_accelerate_gives_the_same_instances(files, truth):
    theirs = predictor(*files)
    theirs.model = rpnkit.accelerate(theirs.model)
    results = instances(theirs, photos())
    assert list(results[0].get_fields()) == list(truth[0].get_fields())
    assert_same(results, truth)


@pytest.mark.usefixtures("cpu_bodies_only")
def test_the_exported_file_gives_detectron2s_results_and_passes_verify(files, truth):
    source, path = load_source(*files), files[0].with_suffix(".onnx")
    to_onnx(source, path)
    with runtime.load(path) as model:
        assert_same(model.detect(photos()), truth)
    assert rpnkit.verify(path, data=photos()[:1], reference=source).passed
