import shutil

import pytest

from detlight.errors import UserError
from detlight.storage import Outputs, write_atomically, write_text


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "new folder" / "file"
    write_text(path, "old")
    with write_atomically(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_text() == "old"
    assert path.read_text() == "new"


def test_a_failed_write_names_the_file_and_leaves_no_trace(tmp_path):
    path = tmp_path / "file"
    write_text(path, "old")
    with pytest.raises(OSError, match=r"No space left on device: '.*/file'"), write_atomically(path) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("file", "old")]


def write(folder, *names, text="ours", command="test", clear=False, **options):
    with Outputs(folder, command, **options).check(folder / name for name in names).writing(clear):
        for name in names:
            write_text(folder / name, text)


@pytest.mark.parametrize("name", ["a.json", "deep/er/猫 100%:\n[a]*.jpg", "not utf-8 \udcff"])
def test_a_command_replaces_its_own_files_also_in_a_copied_folder(tmp_path, name):
    write(tmp_path / "first", name)
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    write(tmp_path / "copy", name, text="new")
    assert (tmp_path / "copy" / name).read_text() == "new"


def test_foreign_and_changed_files_and_inputs_are_refused(tmp_path):
    write(tmp_path, "changed", "input", "devkit/input")
    write(tmp_path, "another command's", command="other")
    (tmp_path / "changed").write_text("mine")
    (tmp_path / "foreign").write_text("ours")
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("input")
    refusals = dict.fromkeys(["foreign", "folder", "another command's"], "did not write")
    refusals |= {"changed": "changed after", "input": "an input", "devkit/input": "an input"}
    for name, reason in (refusals | {"foreign/below": "not a writable folder"}).items():
        with pytest.raises(UserError, match=f"{name}.*{reason}"):
            Outputs(tmp_path, "test", [tmp_path / "link", tmp_path / "devkit"]).check([tmp_path / name])


def test_clearing_deletes_only_the_commands_own_unchanged_files(tmp_path):
    write(tmp_path, "stale", "changed", "input")
    for name in ("changed", "foreign"):
        (tmp_path / name).write_text("mine")
    write(tmp_path, "new", clear=True, inputs=[tmp_path / "input"])
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"changed", "foreign", "input", "new"}


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    outputs = Outputs(tmp_path, "test").check([tmp_path / "file"])
    (tmp_path / "file").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"), outputs.writing():
        write_text(tmp_path / "file", "ours")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_recognized_file_is_replaced_until_it_is_changed(tmp_path):
    (tmp_path / "file").write_text("an older release's")
    write(tmp_path, "file", recognize=lambda path: True)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(UserError, match="changed after"):
        write(tmp_path, "file", recognize=lambda path: True)


def test_a_ledger_that_a_full_disk_cut_still_works(tmp_path):
    write(tmp_path, "first", "second")
    (tmp_path / "second").unlink()
    (ledger := tmp_path / ".detlight-test").write_bytes(ledger.read_bytes()[:-20])
    for text in ("again", "and again"):
        write(tmp_path, "first", "second", text=text)
        assert (tmp_path / "second").read_text() == text
