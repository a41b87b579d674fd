import json
import re

import pytest

from rpnkit.errors import InputError
from rpnkit.frameworks.loading.class_names import read_classes
from rpnkit.spec import DetectionSpec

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


def test_the_background_is_known_by_its_name_or_its_label(read):
    assert read("names.txt", "0 things\n1 a\n2 b\n3 c")[0] == ("a", "b", "c")
    assert read("names.txt", "name\na\nb\nc\nBG", "detectron2")[0] == ("a", "b", "c")
    assert read("names.txt", "label\nb\nc")[0] == ("label", "b", "c")


def test_ids_with_gaps_may_be_the_models_own_labels(read):
    names, ids = read("coco.json", json.dumps(CATEGORIES), classes=12)
    assert ids == tuple(range(1, 13)) and (names[2], names[3], names[11]) == ("person", "N/A", "traffic light")


def test_an_annotation_file_may_be_large(read):
    content = {"categories": CATEGORIES, "info": "x" * (5 << 20)}
    assert read("instances.json", json.dumps(content)) == (NAMES, (3, 7, 12))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("names.txt", "", "It lists none"),
        ("names.txt", "a\nb", "names 2 class(es), but the model has 3"),
        ("names.txt", "a\nb\nc\nd", "names 4 class(es), but the model has 3"),
        ("names.txt", "background\na\nb", "names 2 class(es) besides the background"),
        ("names.txt", "café\nb\nc".encode("cp1252"), "not UTF-8"),
        ("names.txt", "a\nb\nc".encode("utf-16-le"), "UTF-8"),
        ("names.csv", "id,name\n1,a\n1,b\n2,c", "The id 1 is given 2 times"),
        ("names.csv", "id,name\n1,a\n2,\n3,c", "Entry 2 has no name"),
        ("names.csv", "id,name\n1,a\nx,b\n3,c", "An id is 'x'"),
        ("names.json", '["a", "b", "c"', "Cannot read the class names"),
        ("names.yaml", "[a, null, c]", "Entry 2 has no name"),
        ("names.txt", "a\n\x1b[32mb\nc", "control character"),
        ("names.yaml", "[a, true, c]", "put it in quotes"),
        ("names.yaml", "!!python/object/apply:print [a]", "must hold a list of names"),
    ],
)
def test_a_wrong_file_is_explained(read, name, content, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        read(name, content)
