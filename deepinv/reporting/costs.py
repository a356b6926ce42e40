"""What a result costs beside its original, as rows of the before-and-after table."""

from collections.abc import Callable

from deepinv.reporting.report import TableRow


def _row(title: str, form: Callable[[float], str], *values: float | None) -> TableRow:
    before, after = ("n/a" if value is None else form(value) for value in values)
    return title, before, after


def count_row(title: str, before: int, after: int) -> TableRow:
    return _row(title, "{:,}".format, before, after)


def size_row(before: int, after: int) -> TableRow:
    return _row("size", lambda size: f"{size / 1e6:.2f} MB", before, after)


def latency_row(runtime: str, before: float | None, after: float | None) -> TableRow:
    return _row(f"latency in {runtime}", "{:.2f} ms".format, before, after)


def slowdown_warning(finding: str, latency: float, original: float, remedy: str = "") -> str:
    return (
        f"the {finding} here, at {latency:.2f} against {original:.2f} ms. {remedy}Time it on the "
        "processor and runtime that you deploy on, or keep the original"
    )
