"""Settings, interrupts and the choice of a mechanism, on a made-up /proc and /sys."""

import errno
import os
from itertools import count
from pathlib import Path

import pytest

from rtaffinity.errors import Error
from rtaffinity.model.members import Members
from rtaffinity.placement import DriftKind, ImmovableIrq, Inspector, Placer, Setting, irqs, journal, settings
from rtaffinity.placement.journal import Journal
from tests.host.trees import CPU, write
from tests.placement.faults import at_write, dies_at_write, refuse
from tests.placement.subjects import on, whole

IRQ = "proc/irq/9/smp_affinity_list"


class Dimmers(Setting, name="dimmers"):
    """A toy, of which the product knows nothing."""

    def files(self, value, cpus, root):
        return dict.fromkeys(root.glob("sys/lamp*/level"), str(value))

    def parse(self, text):
        return int(text)


@pytest.fixture
def tree(tmp_path):
    files = {f"{CPU}/online": "0-3", f"{CPU}/possible": "0-3", "proc/sys/kernel/random/boot_id": "boot"}
    return write(tmp_path, files | {"sys/lamp0/level": 1, "sys/lamp1/level": 2, IRQ: "0-3"})


@pytest.fixture
def writer(tree, run_dir):
    return lambda: Placer(run_dir, masks_only=True, root=tree)


@pytest.fixture
def levels(tree):
    return lambda: [path.read_text().strip() for path in sorted(tree.glob("sys/lamp*/level"))]


def test_a_setting_is_tried_kept_watched_and_given_back(tree, run_dir, writer, levels):
    with writer() as placer:
        placer.apply({}, {}, {"dimmers": 5})
        assert (levels(), placer.accepted_settings) == (["5", "5"], {})
        placer.accept()
        for trial, expected in (({"dimmers": 7}, ["7", "7"]), ({}, ["1", "2"])):
            placer.apply({}, {}, trial)
            assert (levels(), placer.settings_in_force, placer.drift()) == (expected, trial, [])
            placer.revert()
            assert levels() == ["5", "5"]
    assert Inspector(run_dir, root=tree).accepted_settings == {"dimmers": 5}

    write(tree, {"sys/lamp1/level": 9})
    with writer() as placer:
        placer.follow({})
        (drift,) = placer.drift()
        assert drift.kind is DriftKind.SETTING
        assert str(drift) == f"{tree}/sys/lamp1/level of setting dimmers: 9 instead of 5"
        placer.reapply({})
        assert (levels(), placer.drift()) == (["5", "5"], [])
        assert "lamp1/level is 2 again" in str(placer.release())
    assert (levels(), (run_dir / "undo.json").exists()) == (["1", "2"], False)


@pytest.mark.parametrize("accepted", [{}, {"dimmers": 5}])
def test_a_writer_killed_midway_is_undone_by_one_that_lacks_the_setting(
    writer, levels, monkeypatch, accepted
):
    def try_and_revert(placer):
        placer.apply({}, {}, {"dimmers": 7})
        placer.revert()

    with writer() as placer:
        placer.apply({}, {}, accepted)
        placer.accept()
    before, left = levels(), set()
    for number in count():
        killed = dies_at_write(number, writer(), try_and_revert)
        left.add(tuple(levels()))
        with monkeypatch.context() as patch:
            patch.setattr(Setting, "kinds", {})
            with writer() as placer:
                assert (levels(), placer.settings_in_force) == (before, accepted), number
        if not killed:
            break
    assert left >= {("7", ""), ("", "7")}, "it was killed between the files, and with one of them emptied"
    with writer() as placer:
        placer.release()
    assert levels() == ["1", "2"]


def test_a_setting_is_whole_or_undone(writer, levels):
    with writer() as placer:
        for number in count():
            try:
                with at_write(number, refuse) as hit:
                    placer.apply({}, {}, {"dimmers": 7})
            except Error:
                assert levels() == ["1", "2"], number
            else:
                assert levels() == ["7", "7"], number
                placer.revert()
            if not hit:
                break
        with pytest.raises(Error, match="there is no setting 'dimer'"):
            placer.apply({}, {}, {"dimer": 1})


def test_a_value_is_read_back_in_the_kernels_own_form(writer, levels, monkeypatch):
    monkeypatch.setattr(
        settings, "write_file", lambda path, text: Path(path).write_text(f"{min(int(text), 9):02}")
    )
    with writer() as placer:
        placer.apply({}, {}, {"dimmers": 7})
        assert (levels(), placer.drift()) == (["07", "07"], [])
        with pytest.raises(Error, match=r"cannot write 12 to .* for setting dimmers: the kernel made it 09"):
            placer.apply({}, {}, {"dimmers": 12})
        assert levels() == ["01", "02"]


def test_a_file_that_has_gone_does_not_hold_up_a_release(tree, writer, levels):
    with writer() as placer:
        placer.apply({}, {}, {"dimmers": 7})
        (tree / "sys/lamp0/level").unlink()
        placer.release()
    assert levels() == ["2"]


@pytest.mark.parametrize(
    ("number", "refused", "is_immovable"),
    [(errno.EIO, {"1"}, True), (errno.EINVAL, {"1", "0-3"}, True), (errno.EINVAL, {"1"}, False)],
)
def test_an_interrupt_that_takes_no_mask_is_immovable(
    tree, writer, monkeypatch, number, refused, is_immovable
):
    def chip(path, cpus):
        if cpus in refused:
            raise OSError(number, os.strerror(number))
        path.write_text(cpus)

    monkeypatch.setattr(irqs, "write_file", chip)
    with writer() as placer:
        with pytest.raises(Error, match="IRQ 9") as refusal:
            placer.apply({"rx": on(1)}, {"rx": Members(irqs=on(9))})
        assert (isinstance(refusal.value, ImmovableIrq), placer.in_force) == (is_immovable, None)
    assert (tree / IRQ).read_text().strip() == "0-3"


@pytest.mark.parametrize(
    ("release", "isolates", "controllers", "confined"),
    [
        ("6.1", True, "", set()),
        ("6.1", True, "cpuset", {"a"}),
        ("6.1", False, "", {"a"}),
        ("6.2", True, "", {"a"}),
    ],
)
def test_the_controller_stays_off_where_services_would_spill_onto_isolated_cpus(
    tree, run_dir, release, isolates, controllers, confined
):
    pid, ordinary = os.getpid(), os.sched_getaffinity(1)
    online = ",".join(map(str, ordinary | {4000} if isolates else ordinary))
    files = {
        f"{CPU}/online": online,
        "proc/sys/kernel/osrelease": release,
        "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        f"proc/{pid}/cgroup": "0::/a.service",
        "run/systemd/system/any": "",
        "sys/fs/cgroup/cgroup.controllers": "cpuset",
        "sys/fs/cgroup/cgroup.subtree_control": controllers,
        "sys/fs/cgroup/cpuset.cpus.effective": online,
        "sys/fs/cgroup/a.service/cgroup.procs": pid,
    }
    assert Inspector(run_dir, root=write(tree, files)).confined({"a": whole(pid)}) == confined


@pytest.mark.parametrize("saves", [0, 1, 2])
def test_every_kind_of_entry_of_format_2_is_read_and_saved_again(tree, saves):
    """The sample was written by 0.2.0's encoder. Never write it anew."""
    (tree / "undo.json").write_bytes(Path(__file__).with_name("every-entry-format-2.json").read_bytes())
    for _ in range(saves):
        Journal(tree, tree).save(Journal(tree, tree).load().record)
    pin = journal.Original("0-1", pinned=True)
    threads = {7: journal.ThreadEntry(1, pin, "a", on(1)), 8: journal.ThreadEntry(2, pin)}
    unit = journal.UnitEntry(on(), "/run/a.conf", None, on(0, 1))

    assert Journal(tree, tree).load().record == journal.UndoRecord(
        accepted={"a": on(1), "nic": on(0)},
        trial={"a": on(0)},
        settled=False,
        since_ticks=5,
        processes={7: journal.ProcessEntry(1, 7, 2, None, "a", "/a.service", {"1": pin}, threads)},
        cpusets={"/a.service": journal.CpusetEntry("a", pin, unit, None, {"1": pin})},
        pins={"a": on()},
        cpus=on(0, 1),
        controllers=["/"],
        irqs={40: journal.IrqEntry("eth0", on(0, 1), "nic", on(0)), 41: journal.IrqEntry("", on(1))},
        bystanders=journal.BystanderEntry({9: (4, "0")}, 6, [11], exposed=True, spills=True),
    )
