"""Fills in the templates. Users' text stays text in them."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rtaffinity.config.units import show_us
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.text import printable, show_assignment


def draw(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters |= {"us": show_us, "cpu_list": format_cpu_list, "pairs": show_assignment}
    return environment.get_template(template).render(values)


def _shown(value: object) -> object:
    """Names may hold control characters, and bytes that are not UTF-8."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "\N{EN DASH}" if value is None else value
