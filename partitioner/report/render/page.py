"""Self-contained HTML pages, without scripts or external resources. Each template extends templates/page.html."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from partitioner import __version__
from partitioner.model.cpus import format_cpus
from partitioner.model.units import format_size, format_time


def render_page(template: str, **values: object) -> str:
    """Render `template` with `values` escaped. The filters `time`, `size`, `cpus` and `number` show None as a dash."""
    return _get_environment().get_template(template).render(values)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("partitioner.report.render"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["version"] = __version__
    formats = {"time": format_time, "size": format_size, "cpus": format_cpus, "number": "{:,}".format}
    for name, formatter in formats.items():
        environment.filters[name] = lambda value, formatter=formatter: "–" if value is None else formatter(value)
    return environment
