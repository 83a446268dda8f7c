"""Public data sets by name, such as `bccd:train`, downloaded once into a cache that any number of processes share."""

import hashlib
import logging
import os
import shutil
import tarfile
import zipfile
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.request import urlopen

from filelock import FileLock

from detlight.errors import UserError, did_you_mean

MAX_UNPACKED_BYTES = 64 << 30  # COCO's training images take 19 GB
TIMEOUT = 60  # seconds of silence

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str | None  # GitHub's archives of a commit are not stable byte for byte

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def folder(self) -> Path:
        return cache_folder() / "data" / self.name.rpartition(".")[0]


@dataclass(frozen=True)
class Named:
    annotations: Archive
    pattern: str  # of the annotation file in there
    images: Archive | None = None  # if they come apart; its one folder is named after the split


_COCO = "https://s3.amazonaws.com/images.cocodataset.org"
_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"
BCCD = Archive("https://github.com/Shenggan/BCCD_Dataset/archive/d272fb1.zip", None)
COCO = Archive(f"{_COCO}/annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c")
COCO_IMAGES = {
    "train": Archive(f"{_COCO}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2"),
    "val": Archive(f"{_COCO}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80"),
}
VOC2007 = Archive(f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64")
VOC2007_TEST = Archive(f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f")
VOC2012 = Archive(f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd")
_SPLITS = ("train", "val", "trainval")
NAMES = {
    **{f"bccd:{split}": Named(BCCD, f"*/*/ImageSets/Main/{split}.txt") for split in (*_SPLITS, "test")},
    **{f"coco2017:{split}": Named(COCO, f"*/instances_{split}2017.json", COCO_IMAGES[split]) for split in COCO_IMAGES},
    **{f"voc2007:{split}": Named(VOC2007, f"*/*/ImageSets/Main/{split}.txt") for split in _SPLITS},
    "voc2007:test": Named(VOC2007_TEST, "*/*/ImageSets/Main/test.txt"),
    **{f"voc2012:{split}": Named(VOC2012, f"*/*/ImageSets/Main/{split}.txt") for split in _SPLITS},
}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "detlight")
    return Path(os.environ.get("DETLIGHT_CACHE") or default).expanduser().absolute()


def is_named(source: str) -> bool:
    return ":" in source and any(name.startswith(source.partition(":")[0] + ":") for name in NAMES)


def fetch(name: str, need_images: bool = True) -> tuple[Path, str | None]:
    """The annotation file of a named data set, and the folder of its images if they come apart from it."""
    if name not in NAMES:
        raise UserError(f"{name}: no such split.{did_you_mean(name, NAMES)}")
    named = NAMES[name]
    folder = _unpacked(named.annotations)
    if not (found := sorted(folder.glob(named.pattern))):
        raise UserError(f"{folder}: holds no {named.pattern}; delete the folder to download it again")
    return found[0], str(_unpacked(named.images)) if named.images and need_images else None


def is_cached(name: str) -> bool:
    """Whether `fetch` would download nothing."""
    return all(archive.folder.is_dir() for archive in (NAMES[name].annotations, NAMES[name].images) if archive)


def _unpacked(archive: Archive) -> Path:
    """The folder appears by a rename, so if it exists it is whole, and a read-only cache needs no lock."""
    folder = archive.folder
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            scratch = Path(f"{folder}.partial")
            shutil.rmtree(scratch, ignore_errors=True)  # what a killed job left
            scratch.mkdir()
            try:
                _download(archive, scratch / archive.name)
                _unpack(scratch / archive.name, scratch / "contents")
                (scratch / "contents").rename(folder)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _download(archive: Archive, target: Path) -> None:
    mirror = os.environ.get("DETLIGHT_MIRROR")
    url = f"{mirror.rstrip('/')}/{archive.name}" if mirror else archive.url
    log.warning("Downloading %s into %s", url, cache_folder())
    try:
        with urlopen(url, timeout=TIMEOUT) as response, target.open("wb") as file:
            shutil.copyfileobj(response, file, 1 << 20)
            promised = int(response.headers.get("Content-Length", file.tell()))
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(f"{url}: the download failed ({error}); try again, or give a local copy's path") from None
    with target.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if target.stat().st_size != promised or archive.md5 not in (None, digest):
        raise UserError(f"{url}: the download is incomplete or its checksum is wrong; try again")


def _unpack(path: Path, folder: Path) -> None:
    try:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as zipped:
                _check_members(path, [(member.filename, member.file_size, True) for member in zipped.infolist()])
                zipped.extractall(folder)
        else:
            with tarfile.open(path) as tar:
                _check_members(path, [(member.name, member.size, member.isfile() or member.isdir()) for member in tar])
                tar.extractall(folder, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError) as error:
        raise UserError(f"{path.name}: the download is not a sound archive: {error}") from None


def _check_members(path: Path, members: list[tuple[str, int, bool]]) -> None:
    for name, _, is_plain in members:
        if not is_plain or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise UserError(f"{path.name}: refused, since its member {name!r} is a link or leads out of the folder")
    if sum(size for _, size, _ in members) > MAX_UNPACKED_BYTES:
        raise UserError(f"{path.name}: refused, since it unpacks to more than {MAX_UNPACKED_BYTES >> 30} GB")
