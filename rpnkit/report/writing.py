"""A report as its two files."""

from collections.abc import Mapping

from rpnkit.files import StrPath, write_files
from rpnkit.report.schema import Report


def to_html(report: Report) -> bytes:
    from rpnkit.report.html import render  # only a page needs Jinja

    return render(report).encode(errors="backslashreplace")  # a file's name need not be Unicode


def report_files(report: Report, json: StrPath | None, html: StrPath | None) -> Mapping[StrPath, str | bytes]:
    """The content of each file that is asked for."""
    forms = ((json, Report.to_json), (html, to_html))
    return {path: render(report) for path, render in forms if path is not None}


def write_report(report: Report, json: StrPath | None, html: StrPath | None) -> None:
    """Write either form or both. If one fails, neither old file is replaced."""
    write_files(report_files(report, json, html))
