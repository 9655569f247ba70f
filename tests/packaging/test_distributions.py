"""Quick checks of what is shipped. The .deb is tested in the guest."""

import configparser
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
HOMES = {
    "rtaffinity": "rtaffinity",
    "daemon/rtaffinityd": "rtaffinityd",
    "systemd": "rtaffinity/data/systemd",
    "etc": "rtaffinity/data/etc",
}


def build(source, kind):
    code = f"from setuptools.build_meta import *; build_{kind}('dist')"
    subprocess.run([sys.executable, "-Pc", code], cwd=source, check=True, capture_output=True)
    (made,) = (source / "dist").iterdir()
    return made


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source") / "copy"
    leftovers = shutil.ignore_patterns(".*", "dist", "*.egg-info", "__pycache__", "tests", "benchmarks")
    return shutil.copytree(CHECKOUT, copy, symlinks=True, ignore=leftovers)


def test_setup_cfg_lists_every_package():
    settings = configparser.ConfigParser()
    settings.read(CHECKOUT / "setup.cfg")
    folders = {
        ".".join(module.parent.relative_to(top.parent).parts)
        for top in (CHECKOUT / "rtaffinity", CHECKOUT / "daemon/rtaffinityd")
        for module in top.rglob("*.py")
    }
    assert folders - set(settings["options"]["packages"].split()) == set()


def test_a_wheel_made_from_the_sdist_holds_every_file(source, tmp_path):
    wanted = {
        f"{home}/{file.relative_to(source / folder)}"
        for folder, home in HOMES.items()
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
    subprocess.run(["tar", "-xf", build(source, "sdist"), "--strip-components=1"], cwd=tmp_path, check=True)
    assert (tmp_path / "packaging/debian/control").exists() and (tmp_path / "clients/rtaffinity.h").exists()
    with zipfile.ZipFile(build(tmp_path, "wheel")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
