import subprocess
from contextlib import ExitStack

from tests.daemon.running import Daemon
from tests.daemon.test_metrics import free_port, scrape


def test_status_and_the_metrics_show_a_real_phase(scene, cli):
    port, daemon = free_port(), Daemon(scene)
    scene.configure(
        {"loop": {"deadline": "200us", "match": {"cmdline": f"*cycler {scene.folder.name} *"}}}, metrics=port
    )
    with ExitStack() as cleanup:
        cleanup.callback(daemon.stop)
        assert daemon.start().status()["phase"] is None
        assert scrape(port)["phase",] == 0
        # The first phase outlasts the detector's warm-up.
        scene.spawn("tests.phases.cycler", scene.folder.name, *scene.cpus, 6, 90, stdout=subprocess.DEVNULL)

        status = daemon.wait_until(lambda status: status["tasks"]["loop"]["phase"] and status["phase"])

        assert status["tasks"]["loop"]["phase"] == {"level": "high", "left_s": None, "method": None}
        assert scrape(port)["task_phase_high", "loop"] == 1
        assert scrape(port)["phase",] >= 2
        assert "loop is high" in cli("status").stdout
