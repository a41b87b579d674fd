import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpnkit.errors import InputError
from rpnkit.plugins.profiles import make_profile, parse_shapes
from rpnkit.runtime.formats.sidecar import format_shape
from rpnkit.runtime.preprocessing import padded_size, resized_size
from rpnkit.spec import ModelSpec
from support.cases import hard_case, small_spec
from tests.runtime.specs import detector_spec

DETECTOR = detector_spec(min_size=800, max_size=1333)
HEADS = ModelSpec.of_postprocessor(small_spec())
END_TO_END = DETECTOR.replace(end_to_end=True)
BOUNDED = DETECTOR.replace(valid_sizes={"smallest": [100, 33], "largest": [790, 2000]})
SHAPES = st.dictionaries(
    st.from_regex(r"[a-z_][a-z_0-9]{0,8}", fullmatch=True),
    st.lists(st.integers(0, 99_999), min_size=1, max_size=5).map(tuple),
    min_size=1,
    max_size=4,
)


def ends(bounds):
    return format_shape(bounds.min), format_shape(bounds.opt), format_shape(bounds.max)


@given(SHAPES)
def test_trtexecs_spelling_and_polygraphys_mean_the_same(shapes):
    for texts in (
        [",".join(f"{name}:{format_shape(shape)}" for name, shape in shapes.items())],
        [",".join(f"'{name}':{format_shape(shape)}" for name, shape in shapes.items())],
        [" ".join(f"{name}:{list(shape)}" for name, shape in shapes.items())],
        [f"{name}:{list(shape)}".replace(" ", "") for name, shape in shapes.items()],
    ):
        assert parse_shapes(texts) == {name: [shape] for name, shape in shapes.items()}


PIECES = st.sampled_from(["images", "image_sizes", "deltas_1", *":x,[] '-0138", "999999999", "1x3x", "٣", "\0"])
ALMOST = st.builds(
    "{}:{}".format,
    st.sampled_from(["images", "image_sizes", "objectness_0", "deltas_1"]),
    st.lists(st.sampled_from([0, 1, 2, 3, 12, 64, 5000, 10**8]), min_size=2, max_size=4).map(format_shape),
)


@settings(max_examples=500)
@given(
    st.sampled_from([DETECTOR, HEADS]),
    st.lists(ALMOST | st.lists(PIECES).map("".join) | st.text(), max_size=3),
    st.none() | st.lists(PIECES, max_size=4).map("".join),
    st.none() | st.integers(-1, 2000),
)
def test_any_options_give_an_ordered_range_or_a_clear_refusal(spec, shapes, image_size, max_batch):
    try:
        profile = make_profile(spec, shapes, image_size, max_batch)
    except InputError as error:
        assert len(str(error)) < 400
    else:
        assert list(profile) == spec.input_names
        assert all(bounds.holds(bounds.opt) and min(bounds.min) > 0 for bounds in profile.values())


@pytest.mark.parametrize("dialect", ["torchvision", "detectron2"])
@given(size=st.tuples(st.integers(1, 9000), st.integers(1, 9000)))
def test_the_default_profile_takes_any_photo_either_way_up(dialect, size):
    spec = detector_spec(dialect, min_size=800, max_size=1333)
    shape = padded_size(spec.preprocess, resized_size(spec.preprocess, size))
    assert make_profile(spec)["images"].holds((4, 3, *shape))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("1x3x32x32", "1x3x800x1088", "4x3x1344x1344")),
        ({"image_size": "1080x1920", "max_batch": 8}, ("1x3x768x1344", "8x3x768x1344", "8x3x768x1344")),
        ({"shapes": ["images:2x3x64x96"]}, ("2x3x64x96",) * 3),
        ({"shapes": ["images:2x3x64x96"], "max_batch": 3}, ("1x3x64x96", "2x3x64x96", "3x3x64x96")),
        (
            {"shapes": ["images:4x3x64x320", "images:1x3x96x32", "images:[2,3,64,64]"]},
            ("1x3x64x32", "2x3x64x64", "4x3x96x320"),
        ),
    ],
)
def test_options_set_the_range(options, expected):
    profile = make_profile(DETECTOR, **options)
    assert ends(profile["images"]) == expected
    assert ends(profile["image_sizes"]) == tuple(f"{shape[0]}x2" for shape in expected)


def test_the_default_range_stays_within_the_sizes_that_the_model_is_right_for():
    assert ends(make_profile(BOUNDED)["images"]) == ("1x3x128x64", "1x3x768x1088", "4x3x768x1344")


@pytest.mark.parametrize("options", [{"image_size": "1080x1920"}, {"shapes": ["photos:1x1080x1920x3"], "max_batch": 4}])
def test_an_end_to_end_engine_takes_the_photo_as_it_is(options):
    [bounds] = make_profile(END_TO_END, **options).values()
    assert ends(bounds) == ("1x1080x1920x3", "1x1080x1920x3", "4x1080x1920x3")


@pytest.mark.parametrize("options", [{"image_size": "97x61"}, {"shapes": ["deltas_0:2x12x13x8"]}, {}])
def test_every_level_of_a_post_processor_follows_from_one_size(options):
    profile = make_profile(HEADS, **options)
    for name, array in hard_case(HEADS.proposals, "plain", size=(97, 61)).feeds.items():
        assert profile[name].holds(array.shape), name


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (DETECTOR, {"shapes": ["image:1x3x8x8"]}, "Did you mean 'images'"),
        (DETECTOR, {"shapes": ["1x3x8x8"]}, "Write it as images:1x3x800x1344"),
        (DETECTOR, {"shapes": ["images:-1x3x8x8"]}, "Cannot read the shape"),
        (DETECTOR, {"shapes": ["images:3x8x8"]}, "it has 4 axes"),
        (DETECTOR, {"shapes": ["images:1x8x8x3"]}, "must be 1x3x"),
        (DETECTOR, {"shapes": ["images:1x3x8x8,image_sizes:2x2"]}, "Make them the same"),
        (DETECTOR, {"shapes": ["images:2000x3x8x8"]}, "limit is 1024"),
        (DETECTOR, {"shapes": ["images:4x3x8x8"], "max_batch": 2}, "Leave one out"),
        (DETECTOR, {"shapes": ["images:1x3x8x8"], "image_size": "8x8"}, "Give only one"),
        (DETECTOR, {"image_size": "1080"}, "height x width"),
        (DETECTOR, {"image_size": "40000x8"}, "32,768"),
        (detector_spec(min_size=0), {}, "Give --image-size or --shape"),
        (END_TO_END, {}, "such as --image-size 1080x1920"),
        (END_TO_END, {"shapes": ["photos:1x8x8x3", "photos:1x9x8x3"]}, "photos of one size"),
        (END_TO_END, {"shapes": ["photos:1x3x8x8"]}, "must be 1x3x8x3"),
        (BOUNDED, {"image_size": "480x640"}, "800x1088.*but this model is right only"),
        (BOUNDED, {"shapes": ["images:1x3x128x128", "images:1x3x96x128"]}, "96x128.*but this model is right only"),
        (BOUNDED.replace(end_to_end=True), {"image_size": "480x640"}, "800x1088.*but this model is right only"),
        (HEADS, {"shapes": ["objectness_0:1x3x8x8,deltas_0:1x12x8x9"]}, "deltas_0 as 1x12x8x9"),
        (HEADS, {"shapes": ["objectness_0:1x3x9000x9000"]}, "anchors. The limit"),
    ],
)
def test_a_wrong_option_is_named(spec, options, message):
    with pytest.raises(InputError, match=message):
        make_profile(spec, **options)


def test_the_default_profile_takes_a_side_that_rounding_took_past_max_size():
    spec = detector_spec("maskrcnn-benchmark", min_size=800, max_size=1333, size_divisible=1)
    longest = max(resized_size(spec.preprocess, (height, 640))[1] for height in range(32, 640))
    assert 1333 < longest <= make_profile(spec)["images"].max[3]


def test_the_profile_has_the_models_channels():
    spec = detector_spec(channels=1, mean=[0.5], std=[0.2])
    assert make_profile(spec)["images"].max[1] == 1
    assert make_profile(spec.replace(end_to_end=True), image_size="40x60")["photos"].max == (4, 40, 60, 1)
