from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detlight.config import files as config_module
from detlight.config.files import as_class_choice, differing_keys, merge, read_config, to_yaml
from detlight.errors import UserError


def read(tmp_path, content, *flags):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_config([path], flags)


def test_later_sources_win_key_by_key(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.yaml").write_text("x: {a: 1, b: 1, c: 1, d: 1, list: [1, 2]}")
    (tmp_path / "base/b.yaml").write_text("extends: a.yaml\nx: {b: 2, c: 2, d: 2, list: [3]}")
    (tmp_path / "c.yaml").write_text("x.c: 3\nx.d: 3")
    merged = read_config([tmp_path / "base/b.yaml", tmp_path / "c.yaml"], ["--x.d", "4", "--y=[a, 1e-2]"])
    assert merged == {"x": {"a": 1, "b": 2, "c": 3, "d": 4, "list": [3]}, "y": ["a", 0.01]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    text = "lr: 1e-4\r\nbig: 1E3\r\npath: ~/données\r\nquoted: '1e-4'\r\n"
    expected = {"lr": 0.0001, "big": 1000.0, "path": str(Path.home() / "données"), "quoted": "1e-4"}
    assert read(tmp_path, text.encode(encoding)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model:\n  a: 1\ndata: {}\nmodel:\n  b: 2\n", "line 4: 'model' is given twice"),
        ("a:\n\tb: 1\n", "line 2"),
        ("a:\N{NO-BREAK SPACE}1\nb: 2\n", "line 2.*no-break spaces"),
        ("- 1\n", "key: value"),
        ("extends: config.yaml\n", "extends itself"),
        ("extends: confg.yaml\n", "Did you mean 'config.yaml'"),
        ("a: !!python/object/apply:os.getcwd []\n", "line 1"),
        ("name: café\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, message):
    with pytest.raises(UserError, match=message) as caught:
        read(tmp_path, content)
    assert "\n" not in str(caught.value)


def test_flags_that_name_things_stay_text():
    flags = ["--run_dir", "1e-4", "--data.train", "scenes:count=4,seed=0", "--a", "b: #c", "--n", "-1", "--z", "null"]
    expected = {"run_dir": "1e-4", "data": {"train": "scenes:count=4,seed=0"}, "a": "b: #c", "n": -1, "z": None}
    assert read_config([], flags) == expected


@pytest.mark.parametrize("flags", [["--a"], ["--a", "--b", "1"], ["--a", "1", "2"], ["--a", "[1"]])
def test_malformed_flags_are_refused(flags):
    with pytest.raises(UserError):
        read_config([], flags)


def test_a_shipped_config_is_found_inside_an_installed_package(tmp_path, monkeypatch):
    (tmp_path / "package/configs/set").mkdir(parents=True)
    (tmp_path / "package/configs/set/recipe.yaml").write_text("a: 1")
    monkeypatch.setattr(config_module, "_SHIPPED_IN", (tmp_path / "package",))
    monkeypatch.chdir(tmp_path)
    assert read_config(["configs/set/recipe.yaml"]) == read(tmp_path, "extends: configs/set/recipe.yaml") == {"a": 1}
    with pytest.raises(UserError, match=r"Did you mean 'configs/set/recipe\.yaml'"):
        read_config(["configs/set/recipy.yaml"])


@pytest.mark.parametrize(
    ("overlay", "path", "arguments"),
    [
        ("GIoULoss", "GIoULoss", {}),
        ({"class_path": "GIoULoss", "weight": 3}, "GIoULoss", {"weight": 3}),
        ({"class_path": "mine.SmoothL1Loss"}, "mine.SmoothL1Loss", {}),
        ("SmoothL1Loss", "detlight.losses.SmoothL1Loss", {"beta": 1, "weight": 2}),
        ({"weight": 3}, "detlight.losses.SmoothL1Loss", {"beta": 1, "weight": 3}),
        ({"init_args": {"weight": 3}}, "detlight.losses.SmoothL1Loss", {"beta": 1, "weight": 3}),
    ],
)
def test_arguments_survive_only_while_the_class_stays(overlay, path, arguments):
    base = {"class_path": "detlight.losses.SmoothL1Loss", "init_args": {"beta": 1, "weight": 2}}
    assert as_class_choice(merge(base, overlay)) == {"class_path": path, "init_args": arguments}


def test_a_flag_reaches_a_stage_by_name(tmp_path):
    text = "stages: [{name: one, x: 1}, {name: two, x: 2}]"
    assert read(tmp_path, text, "--stages.two.x", "5")["stages"] == [{"name": "one", "x": 1}, {"name": "two", "x": 5}]
    with pytest.raises(UserError, match="Did you mean 'two'"):
        read(tmp_path, text, "--stages.twoo.x", "5")


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("a1e-.:# é\n", max_size=5)
keys = st.sampled_from("abc")
configs = st.dictionaries(keys, st.recursive(leaves, lambda inner: st.dictionaries(keys, inner), max_leaves=5))


@given(configs)
@settings(max_examples=60, derandomize=True, deadline=None)
def test_a_written_config_reads_back_the_same(tmp_path_factory, config):
    again = read(tmp_path_factory.getbasetemp(), to_yaml(config))
    assert again == config
    assert differing_keys(again, config) == {}
