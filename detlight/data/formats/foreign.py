"""Naming the formats that are not read, so that a refusal says what a file is and not only what it is not."""

import re
from pathlib import Path

from detlight.data.files import read_start, visible_files

ADVICE = "which is not read; export or convert it to COCO, VOC or YOLO"
BY_SUFFIX = {
    (".tfrecord", ".tfrecords", ".record"): "TensorFlow's TFRecord",
    (".parquet", ".arrow"): "a Parquet or Arrow table",
    (".mat",): "a MATLAB file",
    (".xlsx", ".xls", ".ods"): "a spreadsheet",
    (".geojson", ".shp"): "a GIS layer",
    (".odgt",): "CrowdHuman's format",
    (".jsonl", ".ndjson", ".manifest"): "JSON Lines",
}
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".7z", ".rar")
NUMBER = r"-?[\d.]+"
BY_CONTENT = {  # the first pattern that the start of a file has
    ".json": {
        r'"rectanglelabels"|"polygonlabels"|"from_name"': "Label Studio's JSON",
        r'"shape_attributes"|"_via_': "VGG Image Annotator's JSON",
        r'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"': "Create ML's JSON",
        r'"classTitle"|"geometryType"': "Supervisely's JSON",
        r'"boundingBox"': "VoTT's JSON",
        r'"box2d"': "BDD100K's JSON",
        r'"label_id"|"dm_format_version"': "Datumaro's JSON",
        r'"FeatureCollection"': "GeoJSON",
        r'"segments_info"': "COCO's panoptic format",
    },
    ".txt": {
        rf"(?m)^[A-Za-z]\S*( +{NUMBER}){{14,15}}\s*$": "KITTI's format",
        rf"(?m)^({NUMBER} +){{8}}[A-Za-z][-\w]*( +\d)?\s*$": "DOTA's format",
        r"(?m)^(\d+,){7}\d+,?\s*$": "VisDrone's format",
        rf"(?m)^\d+,-?\d+(,{NUMBER}){{7,8}}\s*$": "MOT's format",
        r"(?m)^\S+\.\w{3,4}( (\d+,){4}\d+)+\s*$": "the format of YOLO for Keras",
        r"(?m)\.jpg\s*\n\d+\s*\n(\d+ ){9}\d": "WIDER FACE's format",
    },
    ".csv": {
        r"ImageID.*LabelName": "Open Images' CSV",
        r"region_shape_attributes": "VGG Image Annotator's CSV",
        r"filename,width,height,class": "TensorFlow's CSV",
        r"": "a CSV table",
    },
    ".xml": {r"<pt>": "the XML of the LabelMe website", r"<dataset>": "dlib's XML"},
}
LOOKED_AT = 5  # files of each suffix in a folder


def describe_foreign(path: Path) -> str | None:
    """A refusal, if the file, or a file in the folder, is in a known format that is not read."""
    if path.is_file() and path.name.lower().endswith(ARCHIVES):
        return f"{path}: this is an archive; unpack it, and give the folder"
    files = visible_files(path, ("",)) if path.is_dir() else [path]
    for suffixes, name in BY_SUFFIX.items():
        for file in (file for file in files if file.name.lower().endswith(suffixes)):
            return f"{file}: this is {name}, {ADVICE}"
    for suffix, patterns in BY_CONTENT.items():
        for file in [file for file in files if file.name.lower().endswith(suffix)][:LOOKED_AT]:
            start = read_start(file)
            for name in (name for pattern, name in patterns.items() if re.search(pattern, start)):
                return f"{file}: this looks like {name}, {ADVICE}"
    return None
