"""`rtaffinity reload`, whose exit status is what `systemctl reload` shows."""

import socket


def test_a_reload_fails_unless_all_of_the_file_is_in_force(scene, daemon, cli):
    scene.configure({})
    daemon.start()

    scene.config.write_text("mode: enforce\ntasks: [")
    refused = cli("reload")
    assert refused.returncode == 1 and f"the old configuration stays: {scene.config}:" in refused.stderr
    assert daemon.status()["mode"] == "observe"

    with socket.create_server(("127.0.0.1", 0)) as taken:
        scene.configure({}, metrics=taken.getsockname()[1], group="no-such-group")
        partly = cli("reload")
    assert partly.returncode == 1
    assert "cannot serve metrics" in partly.stderr and "no-such-group" in partly.stderr

    scene.configure({}, mode="enforce")
    assert cli("reload").returncode == 0 and daemon.status()["mode"] == "enforce"


def test_status_does_not_show_the_trial_that_a_reload_has_undone(scene, daemon):
    scene.start("control", cpus=scene.cpus[1:])
    tasks, original = {"control": {"deadline": "200us"}}, scene.mask("control")
    scene.configure(tasks, mode="tune", trials={"window": "3min"})
    daemon.start().wait_until(lambda status: status["trying"] == {"control": scene.cpus[1]})

    scene.configure(tasks, mode="enforce")
    daemon.reload()

    assert daemon.status()["tasks"]["control"]["cpus"] == scene.mask("control") == original
