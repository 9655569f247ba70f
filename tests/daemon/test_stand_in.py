"""What clients get while the daemon is in the middle of a move."""

import json
import os
import select
import socket
from pathlib import Path

from rtaffinity import control
from tests.daemon.test_operators_socket import connect, request
from tests.scene import eventually


def test_questions_are_answered_during_a_move_and_orders_wait_for_its_end(scene, daemon):
    scene.start("control", cpus=[])
    original, stall = scene.kernel_state(), scene.folder / "stall"
    scene.configure({"control": {"deadline": "200us"}}, mode="tune")
    environment = os.environ | {"STALL": str(stall), "PYTHONPATH": str(Path(__file__).parents[2])}
    daemon.start(module="tests.daemon.stalling", env=environment)
    eventually(stall.exists)
    try:
        with connect() as operator, operator.makefile("rb") as replies:
            operator.sendall(request("Pause") + request("Status"))
            watch = control.follow("Watch")
            statuses = [next(watch)["status"], next(watch)["status"], daemon.status()]
            assert {status["state"] for status in statuses} == {"searching"}
            assert daemon.decisions("search") and not daemon.decisions("pause")
            assert not select.select([operator], [], [], 0)[0]
            assert scene.kernel_state() != original

            stall.unlink()
            operator.shutdown(socket.SHUT_WR)
            paused, status = (json.loads(reply)["parameters"] for reply in replies.read().split(b"\0")[:-1])
    finally:
        stall.unlink(missing_ok=True)
    assert (paused["state"], status["state"], status["trying"]) == ("paused", "paused", None)
    assert scene.kernel_state() == original
    assert any(reply.get("decision", {}).get("event") == "pause" for reply in watch)
