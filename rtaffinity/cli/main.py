"""`rtaffinity`: finds the command, runs it, and turns an error into a message and an exit status."""

import pkgutil
from importlib import import_module

import click

from rtaffinity.cli import commands
from rtaffinity.cli.output import reporting_errors


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        # A module cannot be called `import`, so that one ends in an underscore.
        return sorted(module.name.rstrip("_") for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module in pkgutil.iter_modules(commands.__path__):
            if module.name.rstrip("_") == cmd_name:
                command: click.Command = import_module(f"{commands.__name__}.{module.name}").command
                return command
        return None

    def invoke(self, ctx: click.Context) -> object:
        with reporting_errors("rtaffinity"):
            return super().invoke(ctx)


@click.group("rtaffinity", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rtaffinity")
def main() -> None:
    """Find by measurement the CPU placement that meets a real-time deadline, apply it and explain it."""
