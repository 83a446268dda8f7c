from functools import reduce
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detlight.config import files as config_module
from detlight.config.files import merge, read_layers, tidy, to_yaml
from detlight.errors import UserError
from tests.training.support import resolved


def read_config(files, flags=()):
    return reduce(merge, map(tidy, read_layers(files, flags)), {})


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
    flags = ["--run_dir", "1e-4", "--wandb.name", "b: #c", "--wandb.group=007", "--model.optimization.lr", "1e-4"]
    config = resolved(overrides=[*flags, "--data.val", "null"])
    assert (config["run_dir"], config["wandb"]["name"], config["wandb"]["group"]) == ("1e-4", "b: #c", "007")
    assert (config["model"]["optimization"]["lr"], config["data"]["val"]) == (0.0001, None)


def test_a_capitalised_name_is_no_class(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("Train", "old.Train"):
        (tmp_path / name).mkdir()
    config = resolved(["configs/instant.yaml", {"data.train": "old.Train"}], ["--data.train", "Train"])
    assert config["data"]["train"] == str(tmp_path / "Train")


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
    ("overlay", "name", "weight"),
    [
        ("GIoULoss", "GIoULoss", 10),
        ({"class_path": "GIoULoss", "weight": 3}, "GIoULoss", 3),
        ("SmoothL1Loss", "SmoothL1Loss", 2),
        ({"weight": 3}, "SmoothL1Loss", 3),
        ({"init_args": {"weight": 3}}, "SmoothL1Loss", 3),
    ],
)
def test_arguments_survive_only_while_the_class_stays(overlay, name, weight):
    base = {"class_path": "detlight.losses.SmoothL1Loss", "init_args": {"beta": 1, "weight": 2}}
    layers = [{"model.head.box_loss": loss} for loss in (base, overlay)]
    loss = resolved(["configs/instant.yaml", *layers])["model"]["head"]["box_loss"]
    assert (loss["class_path"], loss["weight"], loss.get("beta", 1)) == (f"detlight.losses.{name}", weight, 1)


def test_a_flag_reaches_a_stage_by_name():
    sources = ["configs/instant.yaml", {"stages": [{"name": "one", "data.batch_size": 1}, {"name": "two"}]}]
    stages = resolved(sources, ["--stages.two.data.batch_size", "5"])["stages"]
    assert stages == [{"name": "one", "data": {"batch_size": 1}}, {"name": "two", "data": {"batch_size": 5}}]
    with pytest.raises(UserError, match="Did you mean 'two'"):
        resolved(sources, ["--stages.twoo.x", "5"])


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("a1e-.:# é\n", max_size=5)
keys = st.sampled_from("abc")
configs = st.dictionaries(keys, st.recursive(leaves, lambda inner: st.dictionaries(keys, inner), max_leaves=5))


@given(configs)
@settings(max_examples=60, derandomize=True, deadline=None)
def test_a_written_config_reads_back_the_same(tmp_path_factory, config):
    again = read(tmp_path_factory.getbasetemp(), to_yaml(config))
    assert again == config
