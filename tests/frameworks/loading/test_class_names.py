import json
import re

import pytest

from rpnkit.errors import InputError
from rpnkit.frameworks.loading.class_names import describe_classes, read_classes
from rpnkit.spec import DetectionSpec
from tests.runtime.specs import detector_spec

NAMES = ("person", "café table", "traffic light")
CATEGORIES = [{"id": number, "name": name} for number, name in zip((3, 7, 12), NAMES, strict=True)]


@pytest.fixture
def read(tmp_path):
    def read(name, content, dialect="torchvision", classes=3):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_classes(tmp_path / name, DetectionSpec.from_dict({"dialect": dialect, "num_classes": classes}))

    return read


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("plain.txt", "person\ncafé table\ntraffic light", None),
        ("windows.txt", "\ufeffperson \r\n\r\ncafé table\r\ntraffic light\r\n\r\n", None),
        ("background.names", "__background__\nperson\ncafé table\ntraffic light\n", None),
        ("comment.txt", '# my classes\n"person",\n"café table",\n"traffic light"\n', None),
        ("one line.txt", "person, café table, traffic light", None),
        ("column.csv", "name\nperson\ncafé table\ntraffic light\n", None),
        ("python.txt", "['person', 'café table',\n 'traffic light']\n", None),
        ("assigned.py", f"CLASSES = {NAMES!r}", None),
        ("bullets.txt", "Classes:\n- person\n- café table\n- traffic light", None),
        ("labels.txt", "__ignore__\n_background_\nperson\ncafé table\ntraffic light\n", None),
        ("pandas.csv", ",name\n0,person\n1,café table\n2,traffic light", None),
        ("tally.csv", "class,count\nperson,1200\ncafé table,40\ntraffic light,300", None),
        ("label.csv", "label,name\n1,person\n2,café table\n3,traffic light", (1, 2, 3)),
        ("signs.csv", "ClassId,SignName\n0,person\n1,café table\n2,traffic light", (0, 1, 2)),
        ("unsorted.csv", ",id,name,colour\n0,90,traffic light,red\n1,1,person,red\n2,17,café table,", (1, 17, 90)),
        ("retinanet.csv", "person,0\ncafé table,1\ntraffic light,2", (0, 1, 2)),
        ("spaces.txt", "1 person\n2 café table\n3 traffic light", (1, 2, 3)),
        ("dashes.txt", "3 - person\n7 - café table\n12 - traffic light", (3, 7, 12)),
        ("dots.txt", "1. person\n2. café table\n3. traffic light", (1, 2, 3)),
        ("arrows.txt", "3 -> person\n7 -> café table\n12 => traffic light", (3, 7, 12)),
        ("brackets.txt", "[0] person\n[1] café table\n[2] traffic light", (0, 1, 2)),
        ("dashes last.txt", "person - 1\ncafé table - 2\ntraffic light - 3", (1, 2, 3)),
        ("quoted.txt", "1, 'person'\n2, 'café table'\n3, 'traffic light'", (1, 2, 3)),
        ("keyed.txt", f"classes: {list(NAMES)}", None),
        ("list.json", json.dumps(NAMES), None),
        ("list.yaml", "nc: 3\nnames: [person, café table, traffic light]", None),
        ("numbered.txt", "2: café table\n1: person\n3: traffic light\n0: background", (1, 2, 3)),
        ("table.csv", "Classes\n\nName;ID\nperson;3\ncafé table;7.0\ntraffic light;12\n;\n", (3, 7, 12)),
        ("wrapped.csv", 'id,name\n3,person\n7,"café\ntable"\n12,traffic\u00a0light', (3, 7, 12)),
        ("bare.tsv", "3\tperson\n7\tcafé table\n12\ttraffic light", (3, 7, 12)),
        ("by id.json", json.dumps({"12": NAMES[2], "3": NAMES[0], "7": NAMES[1]}), (3, 7, 12)),
        ("by name.yml", "person: 3\ntraffic light: 12\ncafé table: 7", (3, 7, 12)),
        ("instances.json", json.dumps({"images": [], "categories": CATEGORIES[::-1]}), (3, 7, 12)),
    ],
)
def test_every_form_gives_the_same_classes(read, name, content, ids):
    assert read(name, content) == (NAMES, ids)


@pytest.mark.parametrize(
    "names",
    [
        ("30 km/h", "50 km/h", "70 km/h"),
        ("30 km/h", "50 km/h", "20 mph"),
        ("1 star", "2 stars", "3 stars"),
        ("1. Klasse", "2. Klasse", "3. Klasse"),
        ("2-wheeler", "3-wheeler", "car"),
        ("zone 1", "zone 2", "zone 3"),
        ("boeing 747", "airbus 320", "cessna 172"),
        ("010", "12:30", "1.50"),
        ("no", "null", "true"),
        ("tench, Tinca tinca", "goldfish", "shark"),
    ],
    ids=lambda names: names[-1],
)
def test_names_are_read_as_written(read, names):
    assert read("names.txt", "\n".join(names)) == (names, None)
    assert read("names.yaml", "".join(f"- {name}\n" for name in names)) == (names, None)
    by_id = "".join(f"  {number}: {name}\n" for number, name in enumerate(names))
    assert read("data.yaml", f"names:\n{by_id}") == read("ids.txt", by_id) == (names, (0, 1, 2))


def test_numbers_as_names_are_told_from_ids_that_count_up(read):
    assert read("a.json", '{"50": 1, "30": 0, "70": 2}') == (("30", "50", "70"), (0, 1, 2))
    assert read("a.json", '{"0": "30", "1": "50", "2": "70"}') == (("30", "50", "70"), (0, 1, 2))


def test_a_list_follows_the_same_rules_as_a_file():
    spec = detector_spec().detections
    assert read_classes(["__background__", "person", "cafe\u0301 table", "traffic light"], spec) == (NAMES, None)
    for wrong, cause in ((["a", "b"], "names 2 class"), (["a", 2, "c"], "list of strings"), ({*NAMES}, "a list")):
        with pytest.raises(InputError, match=cause):
            read_classes(wrong, spec)


def test_what_was_read_is_shown():
    spec = detector_spec().replace(class_names=NAMES, category_ids=[3, 7, 12])
    assert describe_classes(spec).splitlines()[2] == "  label 2: 'café table', category_id 7"
    assert describe_classes(detector_spec()) == ""


def test_the_background_is_known_by_its_name(read):
    assert read("names.txt", "name\na\nb\nc\nBG", "detectron2")[0] == ("a", "b", "c")
    assert read("names.json", '["label", "b", "c"]')[0] == ("label", "b", "c")


def test_ids_with_gaps_may_be_the_models_own_labels(read):
    names, ids = read("coco.json", json.dumps(CATEGORIES), classes=12)
    assert ids == tuple(range(1, 13)) and (names[2], names[3], names[11]) == ("person", "N/A", "traffic light")
    # detectron2 gives such ids the labels 0 to 2, and people often count one class too many.
    with pytest.raises(InputError, match="names 3 class"):
        read("names.txt", "1: a\n2: b\n3: c", "detectron2", classes=4)


def test_only_an_annotation_file_may_be_large(read):
    content = {"images": [], "categories": CATEGORIES, "info": "x" * (5 << 20)}
    assert read("instances.json", json.dumps(content)) == (NAMES, (3, 7, 12))
    for name in ("names.json", "names.txt"):
        with pytest.raises(InputError, match="over 4 MiB"):
            read(name, json.dumps(NAMES) + " " * (8 << 20))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("names.txt", "", "It lists none"),
        ("names.txt", "1,5 mm\n2,5 mm\n3,5 mm", "the comma may follow an id, or be part of a number"),
        ("names.txt", "1,000 won\n5,000 won\n10,500 won", "the comma may follow an id"),
        ("map.pbtxt", "".join(f"item {{ id: {n} name: 'a{n}' }}\n" for n in (1, 2, 3)), "opens a block"),
        ("names.txt", "a\nb", "names 2 class(es), from 'a' to 'b', but the model has 3"),
        ("names.txt", "a\nb\nc\nd", "names 4 class(es)"),
        ("names.txt", "background\na\nb", "names 2 class(es) besides the background"),
        ("names.txt", "café\nb\nc".encode("cp1252"), "not UTF-8"),
        ("names.txt", "a\nb\nc".encode("utf-16-le"), "UTF-8"),
        ("names.csv", "id,name\n1,a\n1,b\n2,c", "The id 1 is given 2 times"),
        ("names.csv", "id,name\n1,a\n2,\n3,c", "Entry 2 has no name"),
        ("names.csv", "id,name\n1,a\nx,b\n3,c", "An id is 'x'"),
        ("names.json", '["a", "b", "c"', "Cannot read the class names"),
        ("names.yaml", "- a\n-\n- c", "Entry 2 has no name"),
        ("names.txt", "a\n\x1b[32mb\nc", "control character"),
        ("names.json", '["a", true, "c"]', "Put it in quotes"),
        ("names.txt", "name\na\nb", "taken for a header"),
        ("names.txt", "0 a\n1 b\n2 c\n3 d", "names 4 class(es)"),
        ("names.csv", "a,1200\nb,40\nc,300", "a name, an id, a count?"),
        ("names.csv", "a,red\nb,green\nc,blue", "No header says"),
        ("names.csv", "1,a,red\n2,b,green\n3,c,blue", "which of its 3 columns"),
        ("names.csv", "id,class,category\n1,a,x\n2,b,x\n3,c,y", "'class' and 'category'"),
        ("names.csv", "name,code\nb,2\na,1\nc,3", "'code' may hold ids"),
        ("names.txt", "2 door\n4 wheel\n18 ton", "2 may be an id, or part of the name"),
        ("names.txt", "0 - 10\n11 - 20\n21 - 65", "may be an id"),
        ("names.txt", "1: a\n2: b\nc", "may be an id"),
        ("names.txt", "a: 1200\nb: 40\nc: 300", "may be an id"),
        ("names.json", '{"0": 1, "1": 2, "2": 3}', "No header says"),
        ("names.json", '{"1": "a", "2": "b", "3": "c", "3": "d"}', "given twice"),
        ("names.yaml", "names: [a, b, c]\nlabels: [x, y, z]", "both names and labels"),
        ("names.yaml", "!!python/object/apply:print [a]", "must hold a list of names"),
    ],
)
def test_a_wrong_file_is_explained(read, name, content, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        read(name, content)
