"""A run's report: one self-contained HTML page, and the same results as JSON."""

import json
from datetime import UTC, datetime

import jinja2
from upath import UPath

from facetrec.components.evaluate import gate
from facetrec.components.report import charts, tables
from facetrec.config.config import Config
from facetrec.store.io.atomic import write_atomically
from facetrec.store.layout import RootLayout
from facetrec.store.results import OVERALL_SLICE, RunResult

_JSON_FORMAT = 1


def write_report(config: Config) -> UPath:
    """Write a new report under the config's root, and return the path of its HTML page.

    Each model's section is from its latest training, which is an earlier run's if the model was unchanged.
    """
    layout = RootLayout(config.root)
    results = [RunResult.load(layout, model) for model in config.models if layout.get_result_file(model).exists()]
    page_file = layout.reports_directory / f"{datetime.now(UTC):%Y%m%d-%H%M%S}.html"
    save_report(page_file, config.name, results)
    return page_file


def save_report(page_file: UPath, name: str, results: list[RunResult]) -> None:
    """Write the HTML page to `page_file`, and the results to a .json file beside it. `name` is the config's."""
    document = {"format": _JSON_FORMAT, "name": name, "models": [result.model_dump(mode="json") for result in results]}
    contents = {page_file: render_report(name, results), page_file.with_suffix(".json"): json.dumps(document)}
    for file, text in contents.items():
        with write_atomically(file) as staged_file:
            staged_file.write_text(text, encoding="utf-8")


def render_report(name: str, results: list[RunResult]) -> str:
    """Return the report as HTML, with all ids and titles escaped and all charts inlined."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["format_time"] = _format_time
    environment.filters["format_count"] = "{:,}".format
    template = environment.get_template("page.html.jinja")
    return template.render(
        name=name,
        results=results,
        gate_rule=gate.describe_rule(),
        charts=charts,
        tables=tables,
        OVERALL_SLICE=OVERALL_SLICE,
    )


def _format_time(epoch_seconds: float) -> str:
    return f"{datetime.fromtimestamp(epoch_seconds, UTC):%Y-%m-%d %H:%M}"
