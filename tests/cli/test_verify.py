import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from rpnkit.evaluate.parity.references import open_reference
from rpnkit.evaluate.parity.verification import verify
from rpnkit.runtime import load
from support.cases import BUNDLED, HARD_KINDS, SAMPLE, golden_names, hard_case, read_case, shared, small_spec
from support.models import exported, exported_for_cpu
from tests.cli.running import rpnkit, rpnkit_process
from tests.evaluate.parity.tampering import scaled, with_outputs_changed


@pytest.fixture(scope="module")
def model():
    return exported(read_case(SAMPLE).spec)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "any name"
    assert rpnkit("verify", model, "--data", SAMPLE, "--save-reference", path).status == 0
    return path


@pytest.fixture
def spec_file(tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(read_case(SAMPLE).spec.to_dict()))
    return tmp_path / "spec.json"


def small_heads(path, kind="plain", spec=None):
    np.savez(path, **hard_case(spec or small_spec(), kind).feeds)
    return path


def test_the_unchanged_model_passes_and_the_report_says_against_what(model, tmp_path):
    result = rpnkit("verify", model, "--data", SAMPLE, "--json", tmp_path / "a.json", "--html", tmp_path / "a.html")
    assert result.status == 0 and result.out.startswith("PASS: 1,000 of 1,000") and "own spec" in result.out
    report = json.loads((tmp_path / "a.json").read_text())
    parity = report["models"][0]["parity"]
    assert report["passed"] and (parity["matched"], parity["excused"], parity["failures"]) == (1000, {}, 0)
    assert "own spec" in (tmp_path / "a.html").read_text()


@pytest.mark.slow
def test_the_unchanged_model_passes_on_every_real_head(model, spec_file):
    result = rpnkit("verify", model, "--data", shared("heads"), "--reference", spec_file)
    assert result.status == 0 and "4,000 of 4,000" in result.out


@pytest.mark.parametrize("path", [BUNDLED[1], BUNDLED[-1]], ids=lambda path: path.stem)
def test_the_unchanged_model_passes_on_a_frameworks_own_case(path):
    assert rpnkit("verify", exported(read_case(path).spec), "--data", path).status == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", golden_names())
def test_the_unchanged_model_passes_on_every_upstream_case(name):
    case = read_case(path := shared(f"golden/{name}"))
    result = rpnkit("verify", exported_for_cpu(case.spec), "--data", path)
    assert result.status == 0 and f"PASS: {case.upstream[2].sum():,} of {case.upstream[2].sum():,}" in result.out


def test_the_unchanged_model_needs_no_excuse_on_hard_inputs(tmp_path):
    for kind in HARD_KINDS:
        small_heads(tmp_path / f"{kind}.npz", kind)
    result = rpnkit("verify", exported(small_spec()), "--data", tmp_path, "--html", tmp_path / "a.html")
    assert result.status == 0 and "excused" not in result.out


@pytest.mark.parametrize(
    ("setting", "stage"),
    [
        ("nms_thresh=0.69", "suppression"),
        ("dialect=maskrcnn-benchmark", "candidates"),
        ("fpn_post_nms_top_n=1001", "merge"),
    ],
)
def test_another_setting_fails_and_names_the_image_the_box_and_the_stage(model, spec_file, setting, stage):
    result = rpnkit("verify", model, "--data", SAMPLE, "--reference", spec_file, "--set", setting)
    assert result.status == 1 and f"First stage that diverges: {stage}." in result.out
    assert "On sample.safetensors. Row " in result.out and f"{setting.partition('=')[0]} is " in result.out


def test_a_lowered_top_k_fails(tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(small_spec(pre_nms_top_n=200).to_dict()))
    heads = small_heads(tmp_path / "a.npz", "crowded")
    result = rpnkit("verify", exported(small_spec()), "--data", heads, "--reference", tmp_path / "spec.json")
    assert result.status == 1 and "diverges: candidates" in result.out and "On a.npz[0]. Row" in result.out


def test_a_setting_that_changes_no_box_passes_with_a_note(model, spec_file):
    result = rpnkit("verify", model, "--data", SAMPLE, "--reference", spec_file, "--set", "min_size=0.0011")
    assert result.status == 0 and "min_size is" in result.out and "Try more data" in result.out


@pytest.mark.parametrize(("tensor", "factor"), [("boxes", 1.0001), ("scores", 0.999), ("boxes", np.nan)])
def test_a_fault_in_the_graph_fails_though_the_metadata_is_right(model, saved, tmp_path, tensor, factor):
    wrong = scaled(model, tensor, factor, tmp_path / "wrong.onnx")
    reports = ("--json", tmp_path / "a.json", "--html", tmp_path / "a.html")
    result = rpnkit("verify", wrong, "--reference", saved, *reports)
    assert result.status == 1 and "First stage that diverges" in result.out
    assert not json.loads((tmp_path / "a.json").read_text())["passed"]


def swap_rows(outputs):
    outputs["boxes"][-1, :2] = outputs["boxes"][-1, 1::-1].copy()


def swap_images(outputs):
    outputs.update({name: array[::-1] for name, array in outputs.items()})


def fill_padding(outputs):
    outputs["scores"][0, -1] = 1e-9


def find_nothing(outputs):
    outputs.update({name: array * 0 for name, array in outputs.items()})


@pytest.mark.parametrize("change", [swap_rows, swap_images, fill_padding, find_nothing])
def test_tampered_outputs_fail(tmp_path, change):
    with load(path := exported(small_spec())) as model:
        reference = open_reference(model.spec, [small_heads(tmp_path / "a.npz", "empty-then-full")], None, None)
        assert verify(path, model, reference).passed
        assert not verify(path, with_outputs_changed(model, change), reference).passed


@pytest.mark.parametrize("keeps_tie_order", [True, False])
def test_ties_are_excused_only_on_the_backends_that_lose_their_order(tmp_path, keeps_tie_order):
    with load(path := exported(small_spec())) as model:
        model.traits = replace(model.traits, keeps_tie_order=keeps_tie_order)
        reference = open_reference(model.spec, [small_heads(tmp_path / "a.npz", "all-equal")], None, None)
        parity = verify(path, with_outputs_changed(model, swap_rows), reference)
    assert (parity.passed, parity.excused) == ((False, {}) if keeps_tie_order else (True, {"tie": 2}))


def test_a_batch_larger_than_an_engines_is_split(tmp_path):
    with load(path := exported(small_spec())) as model:
        model.max_batch, batches = 1, []
        with_outputs_changed(model, lambda outputs: batches.append(len(outputs["counts"])))
        assert verify(path, model, open_reference(model.spec, [small_heads(tmp_path / "a.npz")], None, None)).passed
    assert batches == [1, 1]


def test_data_on_which_the_reference_finds_nothing_proves_nothing(tmp_path):
    feeds = hard_case(small_spec(), "empty-then-full", batch=1).feeds
    np.savez(tmp_path / "a.npz", **feeds)
    for saving in ((), ("--save-reference", tmp_path / "saved")):
        result = rpnkit("verify", exported(small_spec()), "--data", tmp_path / "a.npz", *saving)
        assert result.status == 2 and "finds nothing" in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


def test_a_saved_reference_needs_no_pytorch(model, saved, tmp_path):
    def run(path, *more):
        return rpnkit_process("verify", path, *more, without=["torch", "torchvision"])

    result = run(model, "--reference", saved, "--html", tmp_path / "a.html", "--dump", tmp_path / "dump")
    assert result.status == 0 and "as saved in any name" in result.out
    assert run(scaled(model, "boxes", 1.001, tmp_path / "wrong.onnx"), "--reference", saved).status == 1
    result = run(model, "--data", SAMPLE)
    assert result.status == 2 and "pip install" in result.err and "--reference FILE" in result.err


def test_a_saved_reference_takes_only_the_data_that_it_recorded(model, saved, tmp_path):
    (tmp_path / "renamed.safetensors").write_bytes(SAMPLE.read_bytes())
    assert rpnkit("verify", model, "--reference", saved, "--data", tmp_path).status == 0
    np.savez(tmp_path / "other.npz", **load_file(SAMPLE))
    assert "no record of" in rpnkit("verify", model, "--reference", saved, "--data", tmp_path).err


def test_a_damaged_or_newer_saved_reference_is_named(model, saved, tmp_path):
    content, middle = saved.read_bytes(), saved.stat().st_size // 2
    for damaged in (content[:middle], content[:middle] + b"flipped" + content[middle + 7 :]):
        (tmp_path / "saved").write_bytes(damaged)
        result = rpnkit("verify", model, "--reference", tmp_path / "saved")
        assert result.status == 2 and "truncated, damaged" in result.err
    arrays = dict(np.load(saved))
    header = json.loads(arrays["rpnkit_reference"].tobytes()) | {"format_version": 3}
    np.savez(
        tmp_path / "new.npz", **arrays | {"rpnkit_reference": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    )
    assert "Upgrade rpnkit" in rpnkit("verify", model, "--reference", tmp_path / "new.npz").err


def test_a_file_name_that_is_not_unicode_is_reported(tmp_path):
    small_heads(tmp_path / "caf\udce9.npz")
    outputs = [word for name in ("json", "html", "save-reference", "dump") for word in (f"--{name}", tmp_path / name)]
    assert rpnkit("verify", exported(small_spec()), "--data", tmp_path, *outputs).status == 0
    assert json.loads((tmp_path / "json").read_text())["models"][0]["parity"]["images"][0]["name"].startswith("caf")


def test_the_dump_has_the_tensors_between_the_stages(model, saved, tmp_path):
    assert rpnkit("verify", model, "--reference", saved, "--dump", tmp_path).status == 0
    (tensors,) = map(load_file, tmp_path.iterdir())
    assert {"model.objectness_0", "model.candidate_boxes", "model.kept_logits"} <= set(tensors)
    np.testing.assert_allclose(tensors["model.boxes"][0], tensors["expected.boxes"], atol=1e-3)


def test_wrong_options_are_refused_and_nothing_is_overwritten(model, saved, spec_file, tmp_path):
    heads = small_heads(tmp_path / "small.npz")
    for arguments, words in [
        ((), "--data"),
        (("--data", tmp_path / "absent"), "does not exist"),
        (("--data", spec_file), "not photos"),
        (("--data", heads), "'objectness_3' is missing"),
        (("--data", SAMPLE, "--set", "nms_thresh=0.5"), "without --reference SOURCE"),
        (("--data", SAMPLE, "--reference", SAMPLE), "not a file that --save-reference wrote"),
        (("--data", SAMPLE, "--reference", spec_file, "--set", "aspect_ratios=[1]"), "The reference cannot run on"),
        (("--data", SAMPLE, "--reference", spec_file, "--json", spec_file), "would overwrite"),
        (("--data", heads, "--save-reference", heads), "would overwrite"),
        (("--reference", saved, "--html", saved), "would overwrite"),
        (("--reference", saved, "--dump", spec_file), "Cannot write"),
    ]:
        result = rpnkit("verify", model, *arguments)
        assert result.status == 2 and words in result.err, (arguments, result)
    result = rpnkit("verify", exported(small_spec()), "--reference", saved)
    assert result.status == 2 and "no data fits both" in result.err


@pytest.mark.slow
def test_a_float16_postprocessor_is_held_to_the_contract_on_rounded_heads(tmp_path):
    half, heads = exported(small_spec(), precision="fp16"), small_heads(tmp_path / "a.npz")
    assert rpnkit("verify", half, "--data", heads, "--save-reference", tmp_path / "half").status == 0
    assert rpnkit("verify", exported(small_spec()), "--reference", tmp_path / "half").status == 0
    assert (
        rpnkit("verify", exported(small_spec()), "--data", heads, "--save-reference", tmp_path / "single").status == 0
    )
    assert "would round" in rpnkit("verify", half, "--reference", tmp_path / "single").err
