"""What a release has stored must open in every later one. Never write the samples anew."""

from pathlib import Path

import pytest

from rtaffinity.model.accepted import DeferredMiss
from rtaffinity.node.memory import Memory
from rtaffinity.placement.journal import Journal

SAMPLES = Path(__file__).with_name("format-1")
PLACEMENT = {"control": {1}, "logger": {0}}


def test_the_notes_of_format_1_open_whole(tmp_path):
    memory = Memory(tmp_path, SAMPLES, pytest.fail)

    assert (memory.pause, memory.miss) == ("maintenance", DeferredMiss({"cpu:logger": 0.5}))
    assert (memory.accepted.placement, memory.accepted.experience_id) == (PLACEMENT, 1)
    assert memory.accepted.policy.clauses == ("assign(Control, Logger) :- diff_lps(Control, Logger).",)


@pytest.mark.parametrize(("version", "cpus"), [(1, set()), (2, {0, 1}), (3, {0, 1})])
def test_an_undo_record_keeps_the_original_masks(tmp_path, version, cpus):
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    sample = SAMPLES.with_name(f"format-{version}") / "undo.json"
    (tmp_path / "undo.json").write_text(sample.read_text().replace("BOOT", boot_id))

    record, remark, lost, is_old = Journal(tmp_path).load()

    threads = [thread for process in record.processes.values() for thread in process.threads.values()]
    assert (remark, lost, record.accepted) == (None, False, PLACEMENT)
    assert (record.cpus, is_old, record.pins["logger"]) == (cpus, version < 3, {0})
    assert {thread.task: thread.original for thread in threads} == {
        "control": ("0-1", False),
        "logger": ("0", True),
    }
    Journal(tmp_path).save(record)
    assert Journal(tmp_path).load() == (record, None, False, False)
    if version >= 3:
        assert (record.settings["shield"].cpus, record.shield.threads) == ({1}, {1: (3, ("0-1", False))})
        assert record.shield.files["proc/irq/9/smp_affinity"].original == "0-1"
