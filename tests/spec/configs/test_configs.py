import json
import subprocess
import sys
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rpnkit import ProposalSpec
from rpnkit.errors import InputError
from rpnkit.spec.configs import load_yaml, parse_overrides, python_dialect, recognise
from rpnkit.spec.configs.python_files import load_python
from support.cases import shared, small_spec

BENCHMARK = """
MODEL:
  RPN:
    USE_FPN: True
    ANCHOR_STRIDE: (8, 16)
    ANCHOR_SIZES: ((32, 40), 64)
    MIN_SIZE: 1e-3
"""
DETECTRON = """
VERSION: 2
MODEL:
  ANCHOR_GENERATOR: {SIZES: [[32, 64]], OFFSET: 0.5}
  RPN: {IN_FEATURES: [p3, p4], BBOX_REG_WEIGHTS: !!python/tuple [2, 2, 1, 1], POST_NMS_TOPK_TEST: 50}
"""
TF = "POOLING_MODE: crop\nTEST: {RPN_POST_NMS_TOP_N: 100}\n"
MMDET = """
model = dict(
    type="FasterRCNN",
    rpn_head=dict(
        type="RPNHead",
        anchor_generator=dict(type="AnchorGenerator", scales=[8], ratios=[0.5, 1], strides=[4, 8]),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.5, 0.5, 1, 1]),
    ),
    test_cfg=dict(rpn=dict(nms_pre=500, max_per_img=200, nms=dict(type="nms", iou_threshold=0.6))),
)
"""
SPEC = json.dumps(small_spec("maskrcnn-benchmark").to_dict(), indent=1)
FILES = {"b.yaml": BENCHMARK, "d.yaml": DETECTRON, "t.yml": TF, "m.py": MMDET, "s.json": SPEC}
FILES |= {"b4.yaml": "MODEL: {RPN: {POST_NMS_TOP_N_TEST: 300}}", "p.yml": "TEST: {HAS_RPN: True, RPN_MIN_SIZE: 8}"}
PY = "dialect=py-faster-rcnn"
GENERATOR = "model.rpn_head.anchor_generator"


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, *pairs, text=None):
        (tmp_path / name).write_bytes((FILES[name] if text is None else text).encode())
        return ProposalSpec.from_file(tmp_path / name, parse_overrides(pairs))

    return write_and_read


@pytest.mark.slow
def test_published_configs_give_what_their_frameworks_read():
    folder = shared("configs")
    for name, entry in json.loads((folder / "expected.json").read_text()).items():
        if "refused" in entry:
            with pytest.raises(InputError, match="no RPN"):
                ProposalSpec.from_file(folder / name)
        else:
            if entry["spec"]["dialect"] == "py-faster-rcnn":
                entry["set"]["IM_SCALE"] = 1
            assert ProposalSpec.from_file(folder / name, entry.get("set")) == ProposalSpec.from_dict(entry["spec"])


@pytest.mark.parametrize(
    ("name", "pairs", "expected"),
    [
        ("b.yaml", [], {"anchor_sizes": [[32, 40], [64]], "min_size": 0.001, "fpn_post_nms_top_n": 2000}),
        ("b.yaml", ["MODEL.DEVICE=cpu", "MODEL.RPN.NMS_THRESH=.5"], {"nms_inclusive": True, "nms_thresh": 0.5}),
        ("b.yaml", ["post_nms_top_n=7"], {"post_nms_top_n": 7, "fpn_post_nms_top_n": 2000}),
        ("b4.yaml", [], {"strides": [16], "anchor_sizes": [[32, 64, 128, 256, 512]], "fpn_post_nms_top_n": 300}),
        ("b4.yaml", ["MODEL.RPN.NMS_THRESH=0"], {"fpn_post_nms_top_n": 6000}),
        ("p.yml", ["IM_SCALE=2"], {"dialect": "py-faster-rcnn", "min_size": 16}),
        ("d.yaml", ["MODEL.RPN.IN_FEATURES=[res5]"], {"strides": [32]}),
        ("d.yaml", ["MODEL.RPN.IN_FEATURES=[res5]", "MODEL.RESNETS.RES5_DILATION=2"], {"strides": [16]}),
        ("d.yaml", [], {"strides": [8, 16], "anchor_sizes": [[32, 64]] * 2, "box_weights": [2, 2, 1, 1]}),
        ("d.yaml", ["post_nms_top_n=7"], {"post_nms_top_n": 7, "fpn_post_nms_top_n": 7, "anchor_offset": 0.5}),
        ("d.yaml", ["MODEL.RPN.IN_FEATURES=[fine, coarse]", "strides=4,32"], {"strides": [4, 32]}),
        ("d.yaml", ["MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS=[[1], [2]]"], {"aspect_ratios": [[1], [2]]}),
        ("d.yaml", ["dialect=torchvision"], {"dialect": "torchvision", "post_nms_top_n": 50}),
        ("t.yml", [], {"dialect": "tf-faster-rcnn-graph", "fpn_post_nms_top_n": 100, "min_size": 0}),
        ("t.yml", ["USE_E2E_TF=false", "USE_GPU_NMS=False"], {"dialect": "tf-faster-rcnn", "nms_inclusive": True}),
        ("t.yml", ["TEST.MODE=top"], {"dialect": "tf-faster-rcnn-top", "pre_nms_top_n": 5000, "nms_thresh": 1}),
        ("d.yaml", ["MODEL.BACKBONE.NAME=build_hrfpn_backbone", "strides=16,32"], {"strides": [16, 32]}),
        ("t.yml", [PY, "ANCHOR_SCALES=[4, 8]", "IM_SCALE=1.5"], {"min_size": 24, "anchor_sizes": [[64, 128]]}),
        ("t.yml", [PY, "min_size=20"], {"min_size": 20}),
        ("t.yml", [PY, "TEST.RPN_MIN_SIZE=0"], {"min_size": 0}),
        ("t.yml", ["dialect=tf-faster-rcnn", "TEST.RPN_POST_NMS_TOP_N=0"], {"fpn_post_nms_top_n": 6000}),
        ("m.py", [], {"anchor_sizes": [[32], [64]], "box_weights": [2, 2, 1, 1], "min_size": -1, "nms_thresh": 0.6}),
        ("m.py", ["model.test_cfg.rpn.max_per_img=9"], {"post_nms_top_n": 9, "fpn_post_nms_top_n": 9}),
        ("m.py", [f"{GENERATOR}.base_sizes=[5, 10]"], {"anchor_sizes": [[40], [80]]}),
        (
            "m.py",
            [f"{GENERATOR}={{'scales': None, 'octave_base_scale': 4, 'scales_per_octave': 2}}"],
            {"anchor_sizes": [[16, 16 * 2**0.5], [32, 32 * 2**0.5]]},
        ),
        ("s.json", ["nms_thresh=5e-1", "nms_inclusive=true"], {"nms_thresh": 0.5, "nms_inclusive": True}),
    ],
)
def test_keys_defaults_and_overrides(read, name, pairs, expected):
    fields = read(name, *pairs).to_dict()
    assert {key: fields[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "pairs", "message"),
    [
        ("b.yaml", ["MODEL.RETINANET_ON=True"], "RetinaNet has no RPN"),
        ("b.yaml", ["MODEL.RPN.USE_FPN=False"], "ANCHOR_STRIDE has 2 entries"),
        ("b.yaml", ["MODEL.RPN.NMS_THRESH=7"], "comes from MODEL.RPN.NMS_THRESH"),
        ("b.yaml", ["MODEL.RPN.NMS_TRESH=0.5"], "Did you mean 'MODEL.RPN.NMS_THRESH'"),
        ("b.yaml", ["nms_tresh=0.5"], "Did you mean 'nms_thresh'"),
        ("b.yaml", ["dialect=detectron"], "Did you mean 'detectron2'"),
        ("b.yaml", ["nms_thresh"], "KEY=VALUE"),
        ("d.yaml", ["MODEL.ANCHOR_GENERATOR.NAME=RotatedAnchorGenerator"], "RotatedAnchorGenerator"),
        ("d.yaml", ["MODEL.META_ARCHITECTURE=RetinaNet"], "'RetinaNet': that model has no RPN"),
        ("d.yaml", ["MODEL.PROPOSAL_GENERATOR.NAME=RRPN"], "RRPN"),
        ("d.yaml", ["MODEL.RPN.IN_FEATURES=[fine]"], "--set strides"),
        ("d.yaml", ["MODEL.BACKBONE.NAME=build_hrfpn_backbone"], "build_hrfpn_backbone.*--set strides"),
        ("d.yaml", ["MODEL.RPN.IN_FEATURES=[p1, p2]"], "--set strides"),
        ("t.yml", [PY], "RPN_MIN_SIZE.*--set IM_SCALE"),
        ("t.yml", [PY, "IM_SCALE=big"], "IM_SCALE is 'big'"),
        ("t.yml", ["TEST.MODE=top", "ANCHOR_SCALES=[3]"], "USE_E2E_TF truncates"),
        ("t.yml", ["dialect=py-faster-rcnn", "TEST.HAS_RPN=False"], "no RPN"),
        ("m.py", ["model.rpn_head.type=GARPNHead"], "GARPNHead"),
        ("m.py", [f"{GENERATOR}.type=LegacyAnchorGenerator"], "LegacyAnchorGenerator"),
        ("m.py", ["model.rpn_head.bbox_coder.clip_border=False"], "clip_border"),
        ("m.py", ["model.rpn_head.loss_cls.type=CrossEntropyLoss"], "use_sigmoid"),
        ("m.py", ["model.test_cfg.rpn.nms.type=soft_nms"], "soft_nms"),
        ("s.json", ["MODEL.RPN.NMS_THRESH=0.5"], "Unknown key"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(read, name, pairs, message):
    with pytest.raises(InputError, match=message):
        read(name, *pairs)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("s.json", SPEC.replace("{", '{"training": true,'), '"training": true'),
        ("s.json", SPEC.replace("min_size", "minsize"), "Did you mean 'min_size'"),
        ("s.json", SPEC[:-9], "not valid JSON"),
        ("s.json", SPEC.replace("{", '{"nms_thresh": 0.1,'), "'nms_thresh' is given twice"),
        ("b.yaml", BENCHMARK + "MODEL: {WEIGHT: a.pth}", "'MODEL' is given twice, on lines 2 and 8"),
        ("b.yaml", BENCHMARK + "    MIN_SIZE: 2", "'MIN_SIZE' is given twice"),
        ("b.yaml", BENCHMARK + "MODEL.RPN.MIN_SIZE: 2", "'MODEL.RPN.MIN_SIZE' is given twice"),
        ("b.yaml", BENCHMARK + "    PRE_NMS_TOP_N_TEST: 0300", "leading zero"),
        ("m.yaml", "_base_: other.yaml\nmodel: {rpn_head: {type: RPNHead}}", "has _base_"),
        ("b.yaml", BENCHMARK + "    MAX_SIZE: 9", "MODEL.RPN.MAX_SIZE"),
        ("d.yaml", DETECTRON.replace("RPN:", "RNP:"), "Did you mean 'MODEL.RPN"),
        ("t.yml", TF + "ANCHOR_SCALE: [4]", "Did you mean 'ANCHOR_SCALES'"),
        ("m.py", MMDET.replace("max_per_img", "max_per_image"), "Did you mean '.*max_per_img'"),
        ("m.py", "model = dict(type='RetinaNet')", "'RetinaNet' has no RPN"),
        ("m.py", "model = dict(", "SyntaxError"),
        ("m.py", "_base_ = 'm.py'", "cycle"),
        ("x.yaml", "MODEL: {RPN: {NMS_THRESH: 0.5}}", "dialect=maskrcnn-benchmark or --set dialect=detectron2"),
        ("x.yaml", "TEST: {HAS_RPN: True}", "dialect=py-faster-rcnn"),
        ("x.yaml", "name: something else", "neither a spec nor a config"),
        ("x.yaml", "model: {_target_: detectron2.modeling.GeneralizedRCNN}", "Give the .py config"),
        ("x.yaml", "", "no keys"),
        ("x.yaml", "a: b: c", "not valid YAML"),
        ("x.yaml", "_BASE_: x.yaml", "cycle"),
        ("x.yaml", "_BASE_: absent.yaml", "no file"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_wrong_file_is_named_with_its_fault(read, name, text, message):
    with pytest.raises(InputError, match=f"(?s)(?=.*{name}).*{message}"):
        read(name, text=text)


@pytest.mark.parametrize("name", ["b.yaml", "d.yaml", "t.yml", "m.py", "s.json"])
def test_a_byte_order_mark_and_crlf_change_nothing(read, name):
    assert read(name, text="\ufeff" + FILES[name].replace("\n", "\r\n")) == read(name)


def test_a_repeated_value_and_a_merge_key_lose_nothing(read):
    assert read("b.yaml", text=BENCHMARK + "    USE_FPN: True\n    <<: {MIN_SIZE: 5}") == read("b.yaml")


def test_a_spec_reads_back_from_yaml_in_any_order(read):
    spec = small_spec(anchor_offset=0.5, score_thresh=0.1)
    assert read("s.yaml", text=yaml.safe_dump(spec.to_dict(), sort_keys=True)) == spec


def test_base_files_are_merged_from_where_each_one_lies(read, tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/root.yaml").write_text(DETECTRON)
    (tmp_path / "bases/middle.yaml").write_text("_BASE_: root.yaml\nMODEL: {RPN: {NMS_THRESH: 0.4}}")
    spec = read("top.yaml", text="_BASE_: bases/middle.yaml\nMODEL: {RPN: {POST_NMS_TOPK_TEST: 9}}")
    assert spec == read("d.yaml", "nms_thresh=0.4", "post_nms_top_n=9")
    assert recognise(load_yaml(tmp_path / "top.yaml")) == "detectron2"
    (tmp_path / "bases/root.py").write_text(MMDET, encoding="utf-8-sig")
    spec = read("top.py", text="_base_ = 'bases/root.py'\nmodel = dict(test_cfg=dict(rpn=dict(nms_pre=9)))")
    assert spec == read("m.py", "pre_nms_top_n=9")


@pytest.mark.parametrize(
    ("text", "dialect"),
    [
        ("from detectron2.config import LazyCall", "detectron2"),
        ("from ..common.mask_rcnn import model", "detectron2"),
        ("from mmengine.config import read_base\nwith read_base():\n    from .base import *", "mmdetection"),
        ("# ported from detectron2\n" + MMDET, "mmdetection"),
    ],
)
def test_a_python_config_is_told_without_running_it(tmp_path, text, dialect):
    (tmp_path / "config.py").write_text(f"{text}\nraise SystemExit", encoding="utf-8-sig")
    assert python_dialect(tmp_path / "config.py") == dialect


def test_a_python_tag_is_refused_and_never_runs(read, tmp_path):
    with pytest.raises(InputError, match="OUTPUT_DIR has the tag"):
        read("d.yaml", text=DETECTRON + f"OUTPUT_DIR: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")
    assert not (tmp_path / "ran").exists()


def test_mmengine_never_gets_a_yaml_file_since_it_would_run_the_tags(tmp_path):
    path = tmp_path / "dump.yaml"
    path.write_text(f"model: {{type: FasterRCNN}}\nwork_dir: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")
    with pytest.raises(InputError, match=r"never runs code\. Give the \.py config"):
        load_python(path)
    assert not (tmp_path / "ran").exists()


def test_files_past_the_limits_are_refused_in_little_time_and_memory(tmp_path):
    doubling = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
    texts = {"aliases.yaml": doubling, "loop.yaml": "a: &a [*a]", "deep.yaml": "a: " + "[" * 10**5}
    texts |= {"deep.json": "[" * 10**5, "large.yaml": "#" * (5 << 20)}
    texts |= {f"chain{n}.yaml": f"_BASE_: chain{n + 1}.yaml" for n in range(40)}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    script = """if True:
        import resource, sys
        from rpnkit import ProposalSpec, RpnkitError
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for name in sys.argv[1:]:
            try:
                ProposalSpec.from_file(name)
            except RpnkitError as error:
                print(error)
    """
    command = [sys.executable, "-c", script, *(str(tmp_path / name) for name in list(texts)[:6])]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.count("is the limit") == 6


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["p2", "(1,)"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=6,
)
KEYS = {
    "b.yaml": "MODEL MODEL.RPN.ANCHOR_SIZES MODEL.RPN.ANCHOR_STRIDE MODEL.RPN.USE_FPN MODEL.RPN.NMS_THRESH dialect",
    "d.yaml": "MODEL.RPN MODEL.RPN.IN_FEATURES MODEL.ANCHOR_GENERATOR.SIZES MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS",
    "t.yml": "TEST TEST.MODE ANCHOR_SCALES ANCHOR_RATIOS USE_E2E_TF TEST.RPN_POST_NMS_TOP_N",
    "m.json": f"{GENERATOR} {GENERATOR}.strides {GENERATOR}.type {GENERATOR}.octave_base_scale {GENERATOR}.base_sizes",
    "s.json": " ".join(ProposalSpec.model_fields),
}


@pytest.mark.parametrize("name", KEYS)
@given(data=st.data())
def test_any_override_gives_a_spec_or_a_message(read, name, data):
    model = {}
    exec(MMDET, model)
    values = VALUES.map(repr) | st.text("[](){},:-+.e01 '\"*&!ptrue\0\n", max_size=12)
    pairs = data.draw(st.lists(st.tuples(st.sampled_from(KEYS[name].split()), values).map("=".join), max_size=2))
    with suppress(InputError):
        spec = read(name, *pairs, text=FILES.get(name) or json.dumps({"model": model["model"]}))
        assert ProposalSpec.from_dict(spec.to_dict()) == spec


@given(
    name=st.sampled_from(["b.yaml", "d.yaml", "s.json"]), at=st.integers(0, 150), cut=st.integers(0, 9), data=st.data()
)
def test_any_damage_to_a_file_gives_a_spec_or_a_message(read, name, at, cut, data):
    junk = data.draw(st.text(":-[]{}&*!<|'\"\n\t 0e.?%", max_size=5) | st.sampled_from(["!!int ", "!!bool ", "<<: "]))
    with suppress(InputError):
        assert read(name, text=FILES[name][:at] + junk + FILES[name][at + cut :]).levels
