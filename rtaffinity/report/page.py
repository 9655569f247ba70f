"""The page: its figures, and the templates that draw them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rtaffinity.config.units import show_us
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.errors import Error
from rtaffinity.explain import wording
from rtaffinity.explain.explanation import Explanation
from rtaffinity.explain.subject import Subject
from rtaffinity.report.axes import LinearAxis
from rtaffinity.report.gauge import Gauge
from rtaffinity.report.heatmap import heat_map
from rtaffinity.report.progress import progress_chart
from rtaffinity.report.tails import tail_charts
from rtaffinity.report.topology import topology
from rtaffinity.text import printable, show_assignment


class Report:
    def __init__(self, subject: Subject) -> None:
        self.explanation = Explanation.of(subject)
        self._gauge = Gauge(self.explanation)
        self._heat_map = heat_map(self.explanation, self._gauge)

    def html(self) -> str:
        explanation, subject = self.explanation, self.explanation.subject
        # A guess may be wide enough to flatten every other bar, so it runs off the scale instead.
        scaled = [cost for cost in explanation.costs if cost.is_known] or explanation.costs
        return (
            _templates()
            .get_template("report.html")
            .render(
                subject=subject,
                experience=subject.experience,
                policy=subject.experience.policy,
                standings=explanation.standings,
                trials=explanation.trials,
                costs=explanation.costs,
                cost_axis=LinearAxis.around(
                    [
                        *(c.cost_us for c in explanation.costs),
                        *(us for c in scaled for us in (c.low_us, c.high_us)),
                    ]
                ),
                gauge=self._gauge,
                heat=self._heat_map,
                topology=topology(subject),
                tails=tail_charts(explanation),
                progress=progress_chart(explanation, self._gauge),
            )
        )

    def write(self, path: Path) -> None:
        html = self.html()
        try:
            path.write_text(html, encoding="utf-8")
        except OSError as error:
            raise Error(f"cannot write the report {path}: {error.strerror}", "name another file") from None

    def to_dict(self) -> dict[str, Any]:
        unit = "deadline" if self._gauge.is_relative else "us"
        return self.explanation.to_dict() | {
            "heat_map": self._heat_map and asdict(self._heat_map) | {"unit": unit},
            "tails": {task: asdict(tail) for task, tail in self.explanation.subject.experience.tails.items()},
        }


def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.globals["wording"] = wording
    environment.filters |= {"us": show_us, "cpu_list": format_cpu_list, "pairs": show_assignment}
    return environment


def _shown(value: object) -> object:
    """Names may hold control characters, and bytes that are not UTF-8."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "\N{EN DASH}" if value is None else value
