"""`export` and `import`, with real processes and the real daemon."""

import json
import re

from rtaffinity import control
from tests.daemon.conftest import daemon
from tests.scene import eventually

__all__ = ["daemon"]

TASKS = {"control": {"deadline": "250us"}, "logger": {}}


def rule(scene, control_at, more=""):
    path = scene.folder / "rule.pl"
    path.write_text(
        f"{more}assign(Control, Logger) :- Control = {scene.cpus[control_at]}, Logger \\= Control."
    )
    return path


def masks(scene):
    return [*scene.mask("control"), *scene.mask("logger")]


def test_one_tuned_node_serves_another_with_no_trials(cli, scene, daemon, monkeypatch):
    scene.start("control", cpus=scene.cpus[1:]), scene.start("logger")
    config, exported = scene.configure(TASKS, mode="enforce"), scene.folder / "exported.pl"
    assert cli("export", "--config", config).returncode == 1
    assert cli("tune", "--config", config).returncode == 0
    tuned = masks(scene)
    assert cli("export", "--output", exported).returncode == 0
    assert 'interrupts"' not in exported.read_text()
    cli("release")
    assert cli("export", "--id", 1).stdout == exported.read_text()

    monkeypatch.setenv("RTAFFINITY_STATE_DIR", str(scene.folder / "second"))
    assert cli("import", "-", "--config", config, input=exported.read_text()).returncode == 0
    status = daemon.start().wait_until(lambda status: status["assignment"])
    assert (masks(scene), status["trials"]) == (tuned, 0)

    daemon.stop()
    cli("release")
    assert not list((scene.folder / "second").glob("*.pl"))


def test_a_running_daemon_takes_an_import_up_but_not_after_a_release(cli, scene, daemon):
    scene.start("control"), scene.start("logger")
    config = scene.configure(TASKS, mode="enforce")
    daemon.start()
    assert "by itself" in cli("import", rule(scene, 0), "--config", config).stdout
    eventually(lambda: masks(scene) == scene.cpus)
    control.call("Release")
    assert "only after `rtaffinity resume`" in cli("import", rule(scene, 1), "--config", config).stdout
    eventually(lambda: [d for d in daemon.decisions() if d["reason"] == "a policy was imported"][1:])
    assert (daemon.status()["state"], masks(scene)) == ("paused", 2 * scene.cpus)
    control.call("Resume")
    eventually(lambda: masks(scene) == scene.cpus[::-1])


def test_a_policy_file_alone_serves_at_boot_with_no_state_directory(scene, daemon):
    (scene.folder / "state").touch()  # Root may write anywhere, but not below a file.
    scene.configure(TASKS, mode="enforce", policy=str(rule(scene, 1)))
    daemon.start()
    scene.start("logger"), scene.start("control")
    eventually(lambda: masks(scene) == scene.cpus[::-1])
    assert daemon.status()["trials"] == 0


def test_other_hardware_is_refused_or_starts_the_search(cli, scene, daemon):
    scene.start("control", cpus=scene.cpus[1:]), scene.start("logger")
    config = scene.configure(TASKS, mode="tune")
    path = rule(scene, 1, 'hardware("cpu_model", "Z80"). hardware("cpus", "0-63"). placed("control", 40).')
    refused = cli("import", path, "--config", config)
    assert refused.returncode == 2
    assert re.search(
        r"cpu model: .* here, Z80 there\n  cpus: .* here, 0-63 there\n.*--as-start", refused.stderr
    )
    assert not (scene.folder / "state").exists()
    assert cli("import", path, "--as-start", "--config", config).returncode == 0
    first = daemon.start().wait_for("trial")["numbers"]["assignment"]
    assert first == {"control": scene.cpus[1], "logger": scene.cpus[0]}
    daemon.wait_for("result")
    assert not (scene.folder / "state/start.pl").exists()


def test_an_imported_file_runs_no_code_and_a_bad_one_replaces_nothing(cli, scene):
    config, proof = scene.configure(TASKS), scene.folder / "ran"
    saved = json.loads(cli("import", rule(scene, 0), "--config", config, "--json").stdout)["path"]
    before = (scene.folder / saved).read_text()
    done = cli("import", rule(scene, 1, f":- shell('touch {proof}').\n"), "--config", config)
    assert (done.returncode, proof.exists(), (scene.folder / saved).read_text()) == (2, False, before)
    assert "rule.pl:1:1: expected assign" in done.stderr
    assert json.loads(cli("import", "--forget", "--json").stdout) == {"removed": [saved]}


def test_a_release_with_no_daemon_is_not_undone_by_the_configured_policy(cli, scene, daemon):
    scene.start("control"), scene.start("logger")
    scene.configure(TASKS, mode="enforce", policy=str(rule(scene, 0)))
    daemon.start().wait_until(lambda status: status["assignment"])
    daemon.stop()
    assert "rtaffinity resume" in cli("release").stderr
    assert (daemon.start().status()["state"], masks(scene)) == ("paused", 2 * scene.cpus)
    control.call("Resume")
    eventually(lambda: masks(scene) == scene.cpus)
