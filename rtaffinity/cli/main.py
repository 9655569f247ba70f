"""`rtaffinity`: finds the command, runs it, and turns an error into a message and an exit status."""

import pkgutil
from importlib import import_module

import click

from rtaffinity.cli import commands
from rtaffinity.cli.blas import use_one_blas_thread
from rtaffinity.output import reporting_errors


def _modules() -> dict[str, str]:
    # A module cannot be called `import`, so that one ends in an underscore.
    return {module.name.rstrip("_"): module.name for module in pkgutil.iter_modules(commands.__path__)}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_modules())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        modules = _modules()
        # For an unknown name all are loaded, since click suggests the nearest of those.
        for name in [cmd_name] if cmd_name in modules else modules:
            self.add_command(import_module(f"{commands.__name__}.{modules[name]}").command, name)
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        with reporting_errors("rtaffinity"):
            return super().invoke(ctx)


@click.group("rtaffinity", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rtaffinity")
def main() -> None:
    """Find by measurement the CPU placement that meets a real-time deadline, apply it and explain it.

    Start with `demo` for a built-in workload, or with `init` and `check` for your own.
    """
    use_one_blas_thread()
