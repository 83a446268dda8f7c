"""What describes a YOLO data set: its class names and its splits, in `data.yaml` or in Darknet's files."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from detlight.data.files import read_text, visible_files
from detlight.data.formats.draft import class_name
from detlight.data.formats.locating import parts_of
from detlight.errors import UserError

SUFFIXES = (".yaml", ".yml", ".data")
USUAL_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "obj.data")
NAME_FILES = ("classes.txt", ".names", ".labels")  # labelImg's, Darknet's and Roboflow's
IMAGE_FOLDERS = ("images", "jpegimages")
NOTHING = ("", "null", "~", "None")


class YoloConfig:
    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.absolute().parent
        text = read_text(path)
        if path.suffix == ".data":
            content: Any = dict(re.findall(r"(?m)^\s*(\w+)\s*=\s*(.*?)\s*$", text))
        else:
            try:
                content = yaml.load(text, _TextLoader)
            except (yaml.YAMLError, RecursionError) as error:
                cause = " ".join(str(error).replace('in "<unicode string>", ', "in ").split())
                cause = "it has a Markdown code fence (```)" if re.search(r"(?m)^```", text) else cause
                raise UserError(f"{path}: not valid YAML: {cause}") from None
        if not isinstance(content, dict) or not {"names", "nc"} & content.keys():
            raise UserError(f"{path}: not a YOLO data.yaml, which has the keys train, val and names")
        self.content = {key: value for key, value in content.items() if value not in NOTHING}

    def names(self) -> dict[int, str] | None:
        """By class number; None if there is only their count."""
        names = self.content.get("names")
        if isinstance(names, str):
            if not (file := self.find(names)).is_file():
                raise UserError(f"{self.path}: names must be a list like [cat, dog], or a file, not {names[:80]!r}")
            names = _read_names(file)
        if names is None:
            return None
        numbered = names if isinstance(names, dict) else dict(enumerate(names))
        for number, name in numbered.items():
            if not (str(number).isdecimal() and isinstance(name, str) and name.strip()):
                raise UserError(f"{self.path}: names needs entries like 0: cat, not {number}: {name!r}")
        if (count := self.content.get("nc")) and not re.fullmatch(rf"0*{len(numbered)}(\.0*)?", str(count)):
            raise UserError(f"{self.path}: nc is {count}, but there are {len(numbered)} names")
        return dict(sorted((int(number), class_name(name)) for number, name in numbered.items()))

    @property
    def has_keypoints(self) -> bool:
        return "kpt_shape" in self.content

    def entries(self, key: str) -> list[Path]:
        """The folders and lists of images under a key such as `train`."""
        entries = self.content[key] if isinstance(self.content[key], list) else [self.content[key]]
        if not all(isinstance(entry, str) and entry for entry in entries):
            raise UserError(f"{self.path}: {key} must be a folder, a list of images in a file, or a list of those")
        return [self.find(entry) for entry in entries]

    def find(self, entry: str) -> Path:
        """Paths often come from another computer, or lead up where they should not, as Roboflow's `../train` does."""
        root = str(self.content.get("path", "")).replace("\\", "/")
        entry = entry.replace("\\", "/")
        written = self.folder / expanded(root) / expanded(entry)
        inside = next((found for name in (entry, f"{root}/{entry}") if (found := find_below(self.folder, name))), None)
        if not exists(written) or ("roboflow" in self.content and inside):
            return inside or find_below(self.folder, labels_of(entry)) or written
        if entry.startswith("../") and not root and inside and not inside.samefile(written):
            raise UserError(f"{self.path}: {entry} could mean {written} or {inside}; write the whole path")
        return written


class _TextLoader(yaml.BaseLoader):
    """Every value stays text, so that classes may be called `no` or `007`."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key, _ in node.value if keys.count(key.value) > 1]:
            raise yaml.MarkedYAMLError(None, None, f"{repeated[-1].value!r} is given twice", repeated[-1].start_mark)
        return super().construct_mapping(node, deep)


def config_in(folder: Path) -> Path | None:
    files = visible_files(folder, SUFFIXES, recursive=False)
    usual = [folder / name for name in USUAL_NAMES if folder / name in files]
    others = (file for file in files if re.search(r"(?m)^names\s*[:=]", read_text(file)))
    found = usual[:1] or list(others)
    if len(found) > 1:
        raise UserError(f"{folder}: both {found[0].name} and {found[1].name} name classes; give one as the data")
    return next(iter(found), None)


def names_near(folders: list[Path]) -> tuple[dict[int, str] | None, bool]:
    """The class names from the first of these folders that has any, and whether labels have keypoints."""
    for folder in filter(Path.is_dir, folders):
        if config := config_in(folder):
            return YoloConfig(config).names(), YoloConfig(config).has_keypoints
        for file in visible_files(folder, NAME_FILES, recursive=False):
            return dict(enumerate(_read_names(file))), False
    return None, False


def labels_of(images: str) -> str:
    """The folder of the labels for a folder of images: its last `images` becomes `labels`."""
    return re.sub(rf"(?i)^(.*/|)({'|'.join(IMAGE_FOLDERS)})(/|$)", r"\1labels\3", images)


def find_below(folder: Path, name: str) -> Path | None:
    """`name` in `folder`, without as many of its leading folders as it takes. A bare `images` could be any split's."""
    parts = parts_of(name)
    endings = [parts[start:] for start in range(len(parts))]
    endings = [ending for ending in endings if ending == parts or ending not in (["images"], ["labels"])]
    return next((path for ending in endings if exists(path := folder.joinpath(*ending))), None)


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (takes any bad name)


def expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (takes an unknown user)


def _read_names(file: Path) -> list[str]:
    names = [class_name(line) for line in read_text(file).rstrip().splitlines()]
    if not names:
        raise UserError(f"{file}: the file is empty; it should have a class name on each line")
    if "" in names:
        raise UserError(f"{file}: line {names.index('') + 1} is empty, so the classes after it have no certain number")
    return names
