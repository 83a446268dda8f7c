import pytest

from detlight.data.sources import read_data
from detlight.errors import UserError
from tests.data.writers import EXPECTED, OBJECTS, objects_of, unscaled_sample, voc, write_image, write_voc

PART = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox></part>"
ORDINARY = {
    "a part before the box": voc(inside=PART),
    "a stale file name": voc(filename="C:\\old\\IMG_1.png"),
    "no file name": voc(filename=""),
    "a size of zero": voc(size=(0, 0)),
    "a size in words": voc(size=("Unspecified", "")),
    "fractions": voc(size=(64.0, 48.0)).replace(">11<", ">11.0<"),
    "spaces around values": voc().replace("<name>", "<name>\n  ").replace("</xmin>", " </xmin>"),
    "comments": voc().replace("<name>c", "<!-- checked --><name>c<!-- sure? -->"),
    "a namespace": voc().replace("<annotation>", '<annotation xmlns="urn:tool">'),
    "a blank first line": '\n<?xml version="1.0"?>\n' + voc(),
    "empty flags": voc(inside="<difficult/><truncated></truncated>"),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_files(tmp_path, kind):
    annotations = read_data(write_voc(tmp_path, {"a": ORDINARY[kind]}))
    assert objects_of(annotations) == EXPECTED
    assert (annotations.sizes.tolist(), annotations.image_ids.tolist()) == ([[48, 64]], ["a"])


def test_corners_are_one_based_and_inclusive_and_zero_is_clipped(tmp_path):
    text = voc([("cat", [0, 0, 64, 48]), ("cat", [4, 4, 5, 5]), ("cat", [-1, -1, 9.5, 9])])
    assert "<xmin>1</xmin><ymin>1</ymin><xmax>64</xmax>" in text
    _, boxes = unscaled_sample(read_data(write_voc(tmp_path, {"a": text})))
    assert boxes == [[0, 0, 64, 48], [4, 4, 5, 5], [0, 0, 9.5, 9]]


def test_difficult_objects_are_kept_and_marked(tmp_path):
    files = {name: voc(inside=f"<difficult>{name}</difficult>") for name in ("0", "1", "False", "true")}
    assert read_data(write_voc(tmp_path, files)).difficult[::2].tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    ("name", "encoding", "declared"),
    [
        ("猫", "utf-8-sig", "utf-8"),
        ("猫", "utf-16", "utf-16"),
        ("猫", "utf-16", "utf-8"),  # saved again by Notepad
        ("猫", "gbk", "GBK"),
        ("猫", "shift_jis", "Shift_JIS"),
        ("café", "cp1252", "windows-1252"),
    ],
)
def test_encodings(tmp_path, name, encoding, declared):
    text = f'<?xml version="1.0" encoding="{declared}"?>\n' + voc([(name, [1, 2, 30, 40])])
    split = write_voc(tmp_path, {name: text.replace("\n", "\r\n").encode(encoding)})
    assert objects_of(read_data(split)) == [[(name, [1, 2, 30, 40])]]


@pytest.mark.parametrize(
    "lines",
    [
        b"a 1\nb.2",
        b"\xef\xbb\xbf# two\r\n\r\n a 1 \r\nb.2\r\nb.2\r\n",
        "a 1\r\nb.2\r\n".encode("utf-16"),
        b"a 1.jpg 1\nb.2.jpg -1\n",  # VoTT
        b"a 1  1\nb.2 -1\n",  # the devkit's list for one class
        b"D:\\set\\JPEGImages\\a 1.jpg\n./Annotations/b.2.xml\n",
    ],
)
def test_split_files(tmp_path, lines):
    split = write_voc(tmp_path, {"a 1": voc(), "b.2": voc(OBJECTS[:1]), "a": voc([]), "b": voc([])})
    split.write_bytes(lines)
    annotations = read_data(split)
    assert annotations.image_ids.tolist() == ["a 1", "b.2"]
    assert objects_of(annotations) == [OBJECTS, OBJECTS[:1]]


@pytest.mark.parametrize(
    ("xml", "image", "data"),
    [
        ("a.xml", "a.jpg", "."),  # labelImg and Roboflow
        ("a.XML", "a.PNG", "."),
        ("a.jpg.xml", "a.jpg", "."),
        ("7.xml", "a.jpg", "."),
        ("labels/a.xml", "data/a.jpg", "labels"),  # FiftyOne
        ("Annotations/a.xml", "images/a.jpg", "Annotations"),  # Label Studio
        ("Annotations/day/a.xml", "JPEGImages/day/a.jpg", "."),  # CVAT
    ],
)
def test_folders(tmp_path, xml, image, data):
    write_image(tmp_path / image)
    (tmp_path / xml).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / xml).write_text(voc())
    (tmp_path / xml).with_name("._a.xml").write_bytes(b"\0\5\26\7")
    annotations = read_data(tmp_path / data)
    assert (tmp_path / image).samefile(annotations.files[0])
    assert objects_of(annotations) == EXPECTED


def test_a_copied_files_stale_name_does_not_take_another_image(tmp_path):
    split = write_voc(tmp_path, {"a": voc(), "b": voc(filename="a.jpg")})
    assert [file[-5:] for file in read_data(split).files] == ["a.jpg", "b.jpg"]
    (tmp_path / "JPEGImages/b.jpg").unlink()
    with pytest.raises(UserError, match=r"b\.xml: the image is not in"):
        read_data(split)


def test_an_image_without_xml_is_empty_unless_many_are(tmp_path):
    split = write_voc(tmp_path, {f"{i:02}": voc() for i in range(12)})
    files = sorted(tmp_path.glob("Annotations/*"))
    files[0].unlink()
    annotations = read_data(split)
    assert objects_of(annotations) == [[]] + [OBJECTS] * 11
    assert annotations.repairs == {"images without an XML file, taken as empty": 1}
    for file in files[1:11]:
        file.unlink()
    with pytest.raises(UserError, match="11 of 12 images, such as '00', have no XML"):
        read_data(split)
    split.write_text("11\nghost\n")
    with pytest.raises(UserError, match="line 2 lists 'ghost'"):
        read_data(split)


def test_a_union_of_overlapping_splits_has_each_image_once(tmp_path):
    both = write_voc(tmp_path, {"a": voc(OBJECTS[1:]), "b": voc()})
    one = both.with_name("val.txt")
    one.write_text("a\n")
    annotations = read_data([one, both])
    assert (annotations.image_ids.tolist(), annotations.classes) == (["a", "b"], ("cat", "dog"))
    assert objects_of(annotations) == [OBJECTS[1:], OBJECTS]


LAUGHS = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(12))
REFUSED = {
    "not valid XML.*line": voc()[:-30],
    "object 2 has no <name>": voc().replace("dog", ""),
    "object 1 has no <bndbox>": voc().replace("bndbox", "polygon"),
    "object 1: <xmin> must be a number like 12.5, not '1,100'": voc().replace(">11<", ">1,100<"),
    "object 2 has a coordinate that is NaN": voc().replace(">60<", ">nan<"),
    "object 1: <difficult> must be 0 or 1": voc(inside="<difficult>maybe</difficult>"),
    "object 1 has several <bndbox>": voc(inside="<bndbox/>"),
    "the root is <annotations>": "<annotations><image/></annotations>",
    "an <object> is not directly inside": voc(inside="<object/>"),
    "entit": f'<!DOCTYPE annotation [<!ENTITY e0 "ha">{LAUGHS}]>' + voc().replace("cat", "&e12;"),
    "declares XML entities": '<!DOCTYPE annotation [<!ENTITY e SYSTEM "other.txt">]>' + voc().replace("cat", "&e;"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_broken_file_is_named(tmp_path, message):
    with pytest.raises(UserError, match=rf"a\.xml: .*{message}"):
        read_data(write_voc(tmp_path, {"a": REFUSED[message]}))
