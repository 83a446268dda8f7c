"""A saved W&B view of one study: its runs grouped by variant, and its comparison. Needs wandb-workspaces."""

from importlib.util import find_spec
from typing import Any

from detlight.errors import UserError
from detlight.runs.wandb_run import CONNECT_SECONDS, WandbSettings
from detlight.studies.analysis.quantities import CURVES
from detlight.studies.report.wandb_media import LINES, PREFIX

TABLES = ("verdicts", "scores", "differences", "cost", "errors", "sizes", "classes")
SECTIONS = {
    "Metrics that all losses share": CURVES,
    "AP by threshold": {f"val/AP{percent}": f"Validation AP{percent}" for percent in (50, 75, 90)},
    "Speed": {"images_per_second": "Images per second", "data_wait": "Share of time spent waiting for data"},
    "Losses, each on a scale of its own": {"train/loss": "Training loss", "val/loss": "Validation loss"},
}


def check_dashboard(settings: WandbSettings) -> None:
    if find_spec("wandb_workspaces") is None:
        raise UserError("--dashboard needs wandb-workspaces: pip install '.[dashboard]' in the checkout")
    if settings.group is None:
        raise UserError("--dashboard shows one W&B group, and these runs are in none; a study's runs are")


def build_dashboard(settings: WandbSettings, entity: str, swept: bool = False) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as views

    def curve(key: str, title: str) -> Any:
        return panels.LinePlot(title=title, y=[key], groupby_aggfunc="mean", groupby_rangefunc="minmax")

    def chart(name: str, title: str, x: str, y: str) -> Any:
        return panels.CustomChart(
            query={"summaryTable": {"tableKey": f"{PREFIX}{name}_table"}},
            chart_name="wandb/line/v0",
            chart_fields={"x": x, "y": y, "stroke": "variant"},
            chart_strings={"title": title},
        )

    tables = [panels.WeavePanelSummaryTable(table_name=PREFIX + name) for name in TABLES]
    charts = [chart(name, *line) for name, line in LINES.items() if swept or name != "ap_by_value"]
    content = {"Comparison": [*tables, *charts]}
    content |= {name: [curve(*entry) for entry in curves.items()] for name, curves in SECTIONS.items()}
    content["Classes and images"] = [
        panels.WeavePanelSummaryTable(table_name="val/per_class"),
        panels.MediaBrowser(title="Detections", media_keys=["val/examples"]),
    ]
    return views.Workspace(
        entity=entity,
        project=settings.project_name,
        name=f"Study {settings.group}".encode("ascii", "replace").decode(),  # W&B refuses some characters here
        sections=[views.Section(name=name, panels=each, is_open=True) for name, each in content.items()],
        runset_settings=views.RunsetSettings(
            filters=[views.Metric("Group") == settings.group], groupby=[views.Metric("JobType")]
        ),
    )


def save_dashboard(settings: WandbSettings, swept: bool) -> str:
    """Returns its address."""
    import wandb

    try:
        if not wandb.login(prompt=False, verify=False):
            raise UserError("you are not logged in; run `wandb login`")
        entity = settings.entity or wandb.Api(timeout=CONNECT_SECONDS).default_entity
        return build_dashboard(settings, str(entity), swept).save().url
    except Exception as error:  # the package is in preview, and has no error class of its own
        raise UserError(f"the dashboard was not saved: {' '.join(str(error).split())}") from error
