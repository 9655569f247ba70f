"""What `check` prints."""

from dataclasses import asdict
from pathlib import Path

from rtaffinity.cli.options import config_argument
from rtaffinity.cli.setup.review import REMARKS_SHOWN, MatchedTask, Review, ShieldReview
from rtaffinity.config.units import format_duration, show_us
from rtaffinity.config.values import Mode
from rtaffinity.cpulist import format_cpu_list
from rtaffinity.linux.findings import Finding, Severity
from rtaffinity.output import say, say_json, say_table
from rtaffinity.text import count, first_of, printable, show_cpus
from rtaffinity.tuning.job import Job

_COLOURS = {"warning": "yellow", "error": "red"}


def _what_each_mode_does(review: Review) -> dict[Mode, str]:
    job, pause = Job.of(review.config), review.memory.pause
    paused = f"; but it is paused ({pause}) until `rtaffinity resume`" if pause else ""
    return {
        Mode.OBSERVE: f"measure {first_of(job.goals) or 'nothing'}, and move nothing",
        Mode.ENFORCE: _enforcing(review) + paused,
        Mode.TUNE: _tuning(review, job) + paused,
    }


def _enforcing(review: Review) -> str:
    given = review.given
    if review.enforced:
        where = first_of(f"{task} on {show_cpus(cpus)}" for task, cpus in review.enforced.items())
        return f"hold {given.path if given else 'the stored placement'} with no trials: {where}"
    if review.memory.imported.policy_to_hold(review.config):
        return "hold nothing, as the policy cannot be held here now"
    return "move nothing until a policy is tuned or imported, or a stored one fits the load"


def _tuning(review: Review, job: Job) -> str:
    if not job.goals:
        return "start no search, as no task is critical"
    when = (
        "search while a deadline is missed"
        if job.has_deadline
        else "lower the tail latency when asked by `retune`"
    )
    if job.limits.only_if or job.limits.hours:
        when += " and `trials.only_if` and `trials.hours` allow it"
    if start := review.memory.imported.starting_point(review.config):
        when += f", starting from {start}"
    if not (search := review.search):
        return f"{when}; how long that takes is unknown until the critical tasks give samples"
    window, longest = (format_duration(seconds * 1e6) for seconds in (search.window_s, search.longest_s))
    return f"{when}: at most {search.trials} trials of up to {window} each, and {longest} in all"


def show_review(review: Review, config_path: Path, as_json: bool) -> None:
    modes = _what_each_mode_does(review)
    if as_json:
        say_json(
            {
                "ok": not review.has_errors,
                "mode": review.config.mode,
                "tasks": {name: asdict(task) for name, task in review.tasks.items()},
                "shield": review.shield and asdict(review.shield),
                "search": review.search and asdict(review.search),
                "modes": modes,
                "findings": list(map(asdict, review.findings)),
            }
        )
    else:
        say(f"{_headline(review, config_path)}\n", colour="red" if review.has_errors else None)
        _say_tasks(review.tasks)
        if review.shield:
            _say_shield(review.shield)
        rows = ((mode + " (set)" * (mode is review.config.mode), text) for mode, text in modes.items())
        say_table(("MODE", "THE DAEMON WOULD"), rows)
        say()
        _say_findings(review.findings)


def _headline(review: Review, path: Path) -> str:
    levels = [finding.level for finding in review.findings]
    if errors := levels.count(Severity.ERROR):
        return f"{path} is valid, but the check found {count(errors, 'error')}, marked below, to fix first."
    warnings = levels.count(Severity.WARNING)
    found = f"{count(warnings, 'warning')} and no error" if warnings else "nothing wrong"
    next_step = f"start or reload the daemon, or search once with `rtaffinity tune{config_argument(path)}`"
    return f"{path} is valid, and the check found {found}. Next, {next_step}."


def _say_tasks(tasks: dict[str, MatchedTask]) -> None:
    if not tasks:
        return
    rows = (_task_row(name, task) for name, task in tasks.items())
    say_table(("TASK", "ROLE", "PIDS", "THREADS", "CPUS", "SAMPLES/S", "PERIOD", "MATCHES"), rows)
    for name, task in tasks.items():
        if task.pins:
            pins = first_of((f"{pin.name} ({pin.tid}) on {show_cpus(pin.cpus)}" for pin in task.pins), 4)
            say(f"Placing {name} would override a pin, which `release` restores: {printable(pins)}.")
    if confined := first_of(name for name, task in tasks.items() if task.confined):
        say(
            f"A cpuset would confine {printable(confined)}. That matters only if such a program later pins "
            "itself to other CPUs, which would fail. A critical task can always pin itself."
        )
    say()


def _say_shield(shield: ShieldReview) -> None:
    moves = shield.moves
    when = "Every placement has the shield" if shield.always else "A search may try the shield"
    processes = count(moves.processes, "process")
    where = f" in {shield.within}" if shield.within else ""
    lines = [f"{count(moves.threads, 'thread')} of {processes}{where}: {first_of(moves.names) or 'none yet'}"]
    if not shield.within:
        lines.append(f"{count(moves.kernel_threads, 'kernel thread')} and the unbound workqueues")
        lines += [f"IRQs {format_cpu_list(shield.irqs)}"] if shield.irqs else []
        lines += [f"the RPS masks of {first_of(shield.steered)}"] if shield.steered else []
    say(f"{when}. It would keep these, and what starts later, off the critical tasks' CPUs:")
    for line in lines:
        say(printable(f"  {line}"))
    for text in moves.left_alone[:REMARKS_SHOWN]:
        say(printable(f"It leaves alone {text}."))
    if shield.idle_latency_us:
        say(f"A search may also bar those CPUs from idle states that take over {shield.idle_latency_us} µs.")
    say()


def _task_row(name: str, task: MatchedTask) -> list[object]:
    rate, pids = task.rate, first_of(map(str, task.pids), 3)
    per_s = rate and f"{'' if rate.basis == 'measured' else '~'}{rate.per_s:.0f}"
    period = rate and show_us(rate.period_us)
    matches = f"IRQ {format_cpu_list(task.irqs)}" if task.irqs else first_of(task.names, 4)
    return [name, task.role, pids, task.threads, format_cpu_list(task.cpus), per_s, period, matches]


def _say_findings(findings: list[Finding]) -> None:
    width = max(len(finding.topic) for finding in findings)
    for finding in findings:
        line = f"{finding.level:7}  {finding.topic:{width}}  {printable(finding.message)}"
        say(line, colour=_COLOURS.get(finding.level))
        for number, remedy in enumerate((finding.remedy or "").splitlines()):
            say(f"{'':{width + 11}}{'   ' if number else '-> '}{remedy}")
