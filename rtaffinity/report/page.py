"""The page and its figures."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from rtaffinity.errors import Error
from rtaffinity.explain import wording
from rtaffinity.explain.explanation import Explanation
from rtaffinity.explain.subject import Subject
from rtaffinity.report.axes import LinearAxis
from rtaffinity.report.drawing import draw
from rtaffinity.report.gauge import Gauge
from rtaffinity.report.heatmap import heat_map
from rtaffinity.report.progress import progress_chart
from rtaffinity.report.tails import tail_charts
from rtaffinity.report.topology import topology


class Report:
    def __init__(self, subject: Subject) -> None:
        self.explanation = Explanation.of(subject)
        self._gauge = Gauge(self.explanation)
        self._heat_map = heat_map(self.explanation, self._gauge)

    def html(self) -> str:
        explanation, subject = self.explanation, self.explanation.subject
        # A guess may be wide enough to flatten every other bar, so it runs off the scale instead.
        scaled = [cost for cost in explanation.costs if cost.is_known] or explanation.costs
        ends_us = (us for cost in scaled for us in (cost.low_us, cost.high_us))
        return draw(
            "report.html",
            wording=wording,
            subject=subject,
            experience=subject.experience,
            policy=subject.experience.policy,
            standings=explanation.standings,
            trials=explanation.trials,
            costs=explanation.costs,
            cost_axis=LinearAxis.around([*(cost.cost_us for cost in explanation.costs), *ends_us]),
            gauge=self._gauge,
            heat=self._heat_map,
            topology=topology(subject),
            tails=tail_charts(explanation),
            progress=progress_chart(explanation, self._gauge),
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
