"""`verify` on cascades, keypoints, INT8, and files that call other bodies than the device's."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from rpnkit.errors import InputError
from rpnkit.evaluate.parity.decoding import check_decoding, record_decoded
from rpnkit.evaluate.parity.matching import Rows
from rpnkit.evaluate.parity.references import open_reference
from rpnkit.evaluate.parity.verification import verify
from rpnkit.export import to_onnx
from rpnkit.frameworks import load_source
from rpnkit.runtime import Detections, load
from rpnkit.runtime.formats.bodies import serialize_for
from rpnkit.spec.quantization import QuantizationSpec
from rpnkit.workflows import verify as workflow
from support import families, seeded
from support.models import exported_family, exported_seeded
from tests.evaluate.parity.stored import Stored, judged
from tests.evaluate.parity.tampering import scaled, with_outputs_changed
from tests.runtime.specs import detector_spec


def parity_of(model, **options):
    return workflow.verify(model, threads=1, **options).models[0].parity


@pytest.fixture
def tensors(tmp_path):
    np.savez(tmp_path / "a.npz", **dict(zip(("images", "image_sizes"), families.inputs(), strict=True)))
    return tmp_path / "a.npz"


@pytest.mark.parametrize("family", ["cascade", pytest.param("c4", marks=pytest.mark.slow)])
def test_a_family_passes_with_every_stage_agreeing(tensors, tmp_path, family):
    model, saved = exported_family(family), tmp_path / "saved"
    parity = parity_of(model, data=tensors, reference=getattr(families, family)(), save_reference=saved)
    assert parity.passed and {stage.status for stage in parity.stages} == {"agrees"}
    assert parity_of(model, reference=saved, html=tmp_path / "a.html").passed


@pytest.mark.parametrize(
    ("tensor", "stage"),
    [("proposal_boxes_3", "refinement 2"), ("class_probabilities", "scoring"), ("keypoints", "keypoints")],
)
def test_a_fault_in_a_cascades_own_stages_is_named(tensors, tmp_path, tensor, stage):
    wrong = scaled(exported_family("cascade"), tensor, 0.995, tmp_path / "wrong.onnx")
    parity = parity_of(wrong, data=tensors, reference=families.cascade())
    assert not parity.passed and [stage.name for stage in parity.stages if stage.status == "diverges"] == [stage]


def cascade_for_photos():
    detector = families.cascade()
    detector.spec = detector.spec.replace(preprocess=detector_spec().preprocess.replace(min_size=64, max_size=96))
    return detector


def test_at_tf32_a_cascade_passes_and_two_swapped_keypoints_of_one_box_fail(tmp_path):
    stored = Stored.of(cascade_for_photos(), seeded.photos(6), tmp_path / "saved")
    found = stored.run_as_tf32()
    assert not judged(stored.saved, "tf32", found).failures
    found[0].extras["keypoints"][0, :2] = found[0].extras["keypoints"][0, 1::-1].copy()
    assert judged(stored.saved, "tf32", found).failures


def test_keypoints_that_the_framework_decodes_half_a_pixel_away_diverge():
    source, photo = load_source(cascade_for_photos()), seeded.photo()
    rows = Rows.from_detections(source.detect(photo))
    decoded = record_decoded(Detections.from_rows(source.spec, photo.shape[:2], rows.arrays()))
    for move, status in ((0, "agrees"), (0.5, "diverges")):
        moved = decoded | {"keypoints": {"points": decoded["keypoints"]["points"] + [move, move, 0]}}
        checks = {check.name: check.status for check in check_decoding(source.spec, photo.shape[:2], rows, moved)}
        assert checks == {"pasting": "agrees", "peaks": status}


def test_a_fault_in_only_the_bodies_that_the_file_calls_fails(tmp_path):
    def parity_with(proto):
        onnx.save(proto, tmp_path / "cuda.onnx")
        return parity_of(tmp_path / "cuda.onnx", data=seeded.photo(), reference=seeded.mask_rcnn())

    on_cpu = onnx.load(exported_seeded())
    proto = onnx.load_from_string(serialize_for(exported_seeded(), "cuda"))
    assert "the file's own cuda bodies" in parity_with(proto).verdict
    only_cuda = {node.op_type for node in proto.graph.node} - {node.op_type for node in on_cpu.graph.node}
    body = next(body for body in proto.functions if body.name in only_cuda and "RoiAlign" in body.name)
    last = next(node for node in body.node if body.output[0] in node.output)
    last.output[0] = "before_fault"
    body.node.append(onnx.helper.make_node("Neg", ["before_fault"], [body.output[0]]))
    parity = parity_with(proto)
    assert not parity.passed and parity.matched == parity.expected and "own cuda bodies: " in parity.verdict


def lose_every_other_object(outputs):
    outputs["labels"][:, ::2] = np.where(outputs["labels"][:, ::2], outputs["labels"][:, ::2] % 4 + 1, 0)


def invert_the_masks(outputs):
    outputs["masks"][outputs["scores"] > 0] = 1 - outputs["masks"][outputs["scores"] > 0]


def lossy_parity(change, kept=95, **changes):
    """Of the float32 file, as if it were quantised, so that `change` is all that it loses."""
    record = QuantizationSpec(min_agreement=0.4, photos=9, objects=100, kept=kept, int8_layers=9, int8_share=1)
    with load(exported_seeded(), threads=1) as model:
        model.spec = model.spec.replace(precision="int8", quantization=record.replace(**changes))
        reference = open_reference(model.spec, seeded.photos(2), "it", lambda: load_source(seeded.mask_rcnn()))
        return verify(exported_seeded(), with_outputs_changed(model, change), replace(reference, source=None))


def test_a_lossy_model_is_held_to_the_agreement_in_its_record():
    assert not lossy_parity(lose_every_other_object).passed
    parity = lossy_parity(lose_every_other_object, kept=45)
    assert parity.passed and parity.lossy and parity.verdict.startswith("Lossy: ")
    assert "within 0 px" not in parity.summary()
    assert "masks are off" in lossy_parity(invert_the_masks).verdict
    with pytest.raises(InputError, match="finds none"):
        lossy_parity(lambda outputs: None, rule={"min_score": 1})


@pytest.mark.slow
def test_an_int8_file_passes_as_lossy_and_its_stages_are_still_exact(tmp_path):
    photos = seeded.write_photos(tmp_path / "photos")
    to_onnx(seeded.mask_rcnn(), model := tmp_path / "int8.onnx", precision="int8", calibration=photos, min_agreement=0)
    parity = parity_of(model, data=photos, reference=seeded.mask_rcnn())
    assert parity.passed and parity.lossy and {"proposals", "RoIAlign", "detections"} <= {s.name for s in parity.stages}
    parity = parity_of(
        scaled(model, "boxes", 1.001, tmp_path / "wrong.onnx"), data=photos, reference=seeded.mask_rcnn()
    )
    assert not parity.passed and parity.first_divergence == "detections"
