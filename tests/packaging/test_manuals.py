"""Man pages and completion, read by the programs that they are for."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from rtaffinity.cli.main import main

CHECKOUT = Path(__file__).parents[2]


def output_of(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    folder = tmp_path_factory.mktemp("share")
    output_of(sys.executable, CHECKOUT / "packaging/manuals.py", folder)
    return folder


@pytest.mark.skipif(not shutil.which("groff"), reason="needs groff")
def test_each_command_has_a_page_with_its_help_and_options(share):
    def rendered(page):
        return " ".join(
            output_of("groff", "-k", "-man", "-ww", "-Tutf8", "-P-cbou", share / "man" / page).split()
        )

    context, overview = click.Context(main), rendered("man1/rtaffinity.1")
    for name in main.list_commands(context):
        command, page = main.get_command(context, name), rendered(f"man1/rtaffinity-{name}.1")
        assert f"rtaffinity-{name}(1)" in overview
        assert " ".join(command.help.replace("\b", "").split()) in page
        for option in command.params:
            assert not isinstance(option, click.Option) or option.hidden or option.opts[0] in page
    assert "--recover" in rendered("man8/rtaffinityd.8")


@pytest.mark.parametrize(
    ("words", "completed"), [("rtaffinity ret", "retune"), ("rtaffinityd --rec", "--recover")]
)
def test_bash_completes(share, words, completed):
    program = words.split()[0]
    script = f"""source {share}/bash-completion/completions/{program}
        COMP_WORDS=({words}) COMP_CWORD=1; _{program}_completion {program}; echo "${{COMPREPLY[@]}}" """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert output_of("bash", "-c", script, env=os.environ | {"PATH": path}) == f"{completed}\n"
