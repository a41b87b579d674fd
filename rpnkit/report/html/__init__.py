"""The report as one HTML page that needs no network and runs no script."""

import base64
import json
import shlex

import jinja2

from rpnkit.evaluate.parity.findings import EXCUSES
from rpnkit.report.description import checkpoint_line, facts
from rpnkit.report.html import charts
from rpnkit.report.schema import Report
from rpnkit.report.text import figure, plural, runs_on, supported_speedup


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
    templates.globals |= {"checkpoint_line": checkpoint_line, "supported_speedup": supported_speedup}
    return templates.get_template("report.html").render(report=report)
