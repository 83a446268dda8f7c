"""Against a server on the loopback interface; no test reaches a real host."""

import hashlib
import io
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from detlight.data import downloads
from detlight.data.sources import read_data
from detlight.errors import UserError
from tests.data.writers import EXPECTED, coco, objects_of, write_image, write_json, write_voc


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if (body := self.server.files.get(self.path[1:])) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[: self.server.breaks_at])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.requests, server.breaks_at = {}, [], None
        monkeypatch.setenv("DETLIGHT_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("DETLIGHT_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(downloads, "NAMES", dict(downloads.NAMES))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def serve(mirror, name, content, part="annotations"):
    """Stand in for one of a data set's archives, checksum and all. `content` is a folder or bytes."""
    archive = getattr(downloads.NAMES[name], part)
    if isinstance(content, Path):
        content = Path(shutil.make_archive(str(content), archive.name[-3:], content)).read_bytes()
    mirror.files[archive.name] = content
    checked = replace(archive, md5=archive.md5 and hashlib.md5(content).hexdigest())
    downloads.NAMES[name] = replace(downloads.NAMES[name], **{part: checked})


@pytest.mark.parametrize(
    ("name", "root"),
    [
        ("bccd:train", "BCCD_Dataset-d272fb1/BCCD"),
        ("voc2007:test", "VOCdevkit/VOC2007"),
        ("voc2012:trainval", "VOCdevkit/VOC2012"),
    ],
)
def test_many_readers_download_once(tmp_path, mirror, name, root):
    split = write_voc(tmp_path / "source" / root)
    split.rename(split.with_stem(name.partition(":")[2]))
    serve(mirror, name, tmp_path / "source")
    with ThreadPoolExecutor(3) as pool:
        assert [objects_of(annotations) for annotations in pool.map(read_data, [name] * 4)] == [EXPECTED] * 4
    assert len(mirror.requests) == 1


def test_cocos_images_come_only_when_needed(tmp_path, mirror):
    write_json(tmp_path / "labels/annotations/instances_val2017.json", coco())
    write_image(tmp_path / "photos/val2017/a.jpg")
    serve(mirror, "coco2017:val", tmp_path / "labels")
    serve(mirror, "coco2017:val", tmp_path / "photos", "images")
    assert objects_of(read_data("coco2017:val", need_images=False)) == EXPECTED
    assert mirror.requests == ["/annotations_trainval2017.zip"]
    assert Path(read_data("coco2017:val").files[0]).is_file()
    assert mirror.requests[1:] == ["/val2017.zip"]


def test_a_failed_download_leaves_nothing_and_can_be_repeated(tmp_path, mirror):
    def assert_refused(name, message):
        with pytest.raises(UserError, match=message):
            read_data(name)
        assert all(path.suffix == ".lock" for path in (tmp_path / "cache/data").iterdir())

    assert_refused("bccd:train", "the download failed .*404")
    serve(mirror, "bccd:train", b"<html>Please log in</html>")
    assert_refused("bccd:train", "not a sound archive")
    mirror.files[downloads.VOC2012.name] = b"something else"
    assert_refused("voc2012:val", "checksum is wrong")
    write_voc(tmp_path / "source/BCCD_Dataset/BCCD")
    serve(mirror, "bccd:train", tmp_path / "source")
    mirror.breaks_at = 100
    assert_refused("bccd:train", "incomplete")
    mirror.breaks_at = None
    assert objects_of(read_data("bccd:train")) == EXPECTED


@pytest.mark.parametrize(
    ("name", "kind"),
    [("bccd:val", "up"), ("bccd:val", "absolute"), *(("voc2007:val", kind) for kind in ("up", "absolute", "link"))],
)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, mirror, name, kind):
    member, buffer = {"up": "../../../../out", "absolute": str(tmp_path / "out"), "link": "out"}[kind], io.BytesIO()
    if name.startswith("bccd"):
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(member, "x")
    else:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            entry = tarfile.TarInfo(member)
            entry.type, entry.linkname = (tarfile.SYMTYPE, str(tmp_path)) if kind == "link" else (tarfile.REGTYPE, "")
            archive.addfile(entry)
    serve(mirror, name, buffer.getvalue())
    with pytest.raises(UserError, match="is a link or leads out of the folder"):
        read_data(name)
    assert not list(tmp_path.rglob("out"))


def test_an_archive_that_unpacks_too_large_is_refused(tmp_path, mirror, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_UNPACKED_BYTES", 100)
    write_voc(tmp_path / "source/BCCD_Dataset/BCCD")
    serve(mirror, "bccd:train", tmp_path / "source")
    with pytest.raises(UserError, match="unpacks to more than"):
        read_data("bccd:train")
