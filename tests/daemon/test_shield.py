"""The shield from the configuration to the release, limited to a cgroup of the test's own."""

import json
import os
import subprocess

import pytest

from rtaffinity import control, paths
from tests.daemon.stored import reboot, store
from tests.daemon.test_metrics import free_port, scrape
from tests.scene import eventually

CONTROL = {"control": {"deadline": "200us"}}


@pytest.fixture
def stranger(plant):
    with subprocess.Popen([*plant.prefix, "sleep", "600"]) as process:
        eventually(lambda: process.pid in plant.pids())
        yield process.pid
        process.kill()


def is_shielded(scene, stranger):
    return os.sched_getaffinity(stranger).isdisjoint(scene.mask("control"))


def test_tune_finds_it_explains_it_and_exports_it(scene, cli, plant, stranger):
    everywhere = os.sched_getaffinity(stranger)
    scene.start("control", alone=stranger)
    os.sched_setaffinity(scene.processes["control"].pid, scene.cpus[1:])  # So the baseline is evidence too.
    config = scene.configure(CONTROL, shield={"within": str(plant)}, trials={"window": "1500ms"})

    preview = json.loads(cli("check", "--config", config, "--json").stdout)["shield"]
    assert (preview["moves"]["names"], preview["irqs"]) == (["sleep"], [])
    assert os.sched_getaffinity(stranger) == everywhere

    tuned = cli("tune", "--config", config, "--json")
    result, besides = json.loads(tuned.stdout), f"the shield within {plant}"
    assert (result["outcome"], result["trials"], result["settings"]) == ("met", 1, {"shield": str(plant)}), (
        tuned.stderr
    )
    assert is_shielded(scene, stranger)
    assert f"trial 1: control={scene.cpus[1]}, with {besides}" in tuned.stderr
    assert result["sentence"].endswith(f"This holds together with {besides}.")

    explained = json.loads(cli("explain", "--json").stdout)
    assert ([one["number"] for one in explained["tried"]], explained["trials"]) == ([1], 1)
    assert f"without {besides}" in cli("explain").stdout
    assert "Not expressed: the shield" in cli("export", "--format", "tuned", "--config", config).stdout

    cli("export", "--output", policy := scene.folder / "policy.pl")
    assert cli("import", policy, "--config", config).returncode == 0
    refusal = cli("import", policy, "--config", scene.configure(CONTROL))
    assert (refusal.returncode, f"needs {besides}" in refusal.stderr) == (2, True)

    assert cli("release").returncode == 0
    assert os.sched_getaffinity(stranger) == everywhere


def test_a_cgroup_that_is_not_there_is_an_error_with_its_place(scene, cli, plant):
    scene.start("control")
    config = scene.configure(CONTROL, shield={"within": f"{plant}/typo"})
    done = cli("tune", "--config", config)
    assert (done.returncode, f"{config}:" in done.stderr, "there is no cgroup" in done.stderr) == (2, 1, 1)


def test_the_daemon_holds_it_as_long_as_the_configuration_asks(scene, daemon, cli, plant, stranger):
    everywhere, cpu = os.sched_getaffinity(stranger), scene.cpus[1]
    scene.start("control")
    scene.configure(CONTROL, mode="enforce", shield={"within": str(plant), "always": True})
    store(control=cpu)
    status = daemon.start().wait_until(lambda status: status["shield"])
    assert (cpu in status["shield"]["cpus"], status["shield"]["threads"]) == (True, 1)
    assert f"Shield  keeps 1 thread of {plant} off CPU" in cli("status").stdout

    daemon.stop()
    assert is_shielded(scene, stranger)
    reboot()
    assert (os.sched_getaffinity(stranger), (paths.run_dir() / "undo.json").exists()) == (everywhere, False)
    scene.configure(CONTROL, mode="enforce", shield={"within": str(plant)})
    daemon.start().wait_until(lambda status: status["shield"])
    assert is_shielded(scene, stranger)

    os.sched_setaffinity(stranger, {cpu})
    status = daemon.wait_until(lambda status: status["shield"]["left"])
    assert (status["state"], f"thread {stranger} (sleep)" in status["warnings"][0]) == ("holding", True)
    os.sched_setaffinity(stranger, everywhere)
    eventually(lambda: is_shielded(scene, stranger))

    scene.configure(CONTROL, mode="enforce")
    control.call("Reload")
    assert (os.sched_getaffinity(stranger), scene.mask("control")) == (everywhere, [cpu])
    assert (daemon.status()["shield"], control.call("Policy")["settings"]) == (None, {})


def test_the_daemon_searches_for_it_and_recalls_it(scene, daemon, plant, stranger):
    scene.start("control", alone=stranger)
    settings = {"shield": {"within": str(plant)}, "trials": {"window": "1500ms"}, "metrics": free_port()}
    scene.configure(CONTROL, mode="tune", **settings)
    found = daemon.start().wait_for("result")["numbers"]
    assert (found["outcome"], found["settings"]) == ("met", {"shield": str(plant)})
    assert found["trials"] <= 2
    assert scrape(settings["metrics"])["shield_kept_off", "threads"] == 1

    control.call("Release")
    assert not is_shielded(scene, stranger)
    control.call("Resume")
    daemon.wait_for("switch")
    assert (is_shielded(scene, stranger), daemon.status()["trials"]) == (True, found["trials"])
