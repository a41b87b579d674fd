"""The report as one HTML page that needs no network and runs no script."""

import base64
import json
import shlex

import jinja2

from rpnkit.evaluate.description import facts
from rpnkit.evaluate.findings import EXCUSES
from rpnkit.evaluate.page import charts
from rpnkit.evaluate.report import Report
from rpnkit.evaluate.report_text import figure, plural, runs_on


def render(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "figure": figure,
        "json": lambda data: json.dumps(data, indent=1, ensure_ascii=False),
        "plural": plural,
        "shell": shlex.join,
    }
    templates.globals |= {"charts": charts, "excuses": EXCUSES, "facts": facts, "runs_on": runs_on}
    return templates.get_template("report.html").render(report=report)
