"""The shield on real processes, limited to a cgroup of the test's own. The guest tests cover the rest."""

import os
import posixpath
import random
from itertools import count

import pytest

from rtaffinity.errors import Error
from rtaffinity.placement import Inspector, Placer
from tests.placement.faults import at_write, dies_at_write, refuse
from tests.placement.subjects import mask, masks, on, state, until, whole

ALL = frozenset(os.sched_getaffinity(0))


@pytest.fixture
def control(spawn):
    return spawn()


@pytest.fixture
def stranger(spawn, plant):
    return spawn(*plant.prefix)


@pytest.fixture
def shield(control, plant):
    def apply(placer, cpu, **others):
        members = {"control": control.whole(critical=True)} | {name: one for name, (_, one) in others.items()}
        placement = {"control": on(cpu)} | {name: on(cpu) for name, (cpu, _) in others.items()}
        placer.apply(placement, members, {"shield": str(plant)})
        return members

    return apply


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr("rtaffinity.placement.placer._SWEEP_S", 0)
    monkeypatch.setattr("rtaffinity.placement.shield._LONGEST_PAUSE_S", 0)


def shielded(placer):
    return ALL - set(placer.shield.cpus)


def test_it_follows_the_placement_and_is_undone_exactly(placer, spawn, control, stranger, shield):
    outsider = spawn()
    pinned = [stranger.ask("thread", cpu) for cpu in (0, 1)]
    before = state(control, stranger, outsider)

    shield(placer, 1)
    assert 1 in placer.shield.cpus
    assert (mask(stranger.pid), mask(pinned[0]), mask(pinned[1])) == (rest := shielded(placer), {0}, rest)
    assert (mask(outsider.pid), placer.shield.threads) == (ALL, 2)
    placer.accept()
    accepted = state(control, stranger, outsider)

    shield(placer, 0)
    assert not any(0 in one for one in masks(stranger.pid))
    placer.apply({"control": on(1)}, {"control": control.whole(critical=True)})
    assert (state(stranger), placer.shield) == ({tid: before[tid] for tid in stranger.tids}, None)
    placer.revert()
    assert state(control, stranger, outsider) == accepted

    assert placer.release().threads == 3
    assert state(control, stranger, outsider) == before


def test_what_is_born_under_it_with_nobody_watching_is_given_back(run_dir, spawn, stranger, shield):
    pinned = stranger.ask("thread", 0)
    narrow = spawn("taskset", "-c", "0")
    with Placer(run_dir) as placer:
        shield(placer, 1)
        placer.accept()
    born = [stranger.ask("thread"), stranger.ask("child")]
    later = [narrow.ask("child"), spawn("taskset", "-c", "0").pid]
    assert not any(1 in mask(tid) for tid in born)
    with Placer(run_dir) as placer:
        placer.release()
    assert [mask(tid) for tid in (*born, pinned, *later)] == [ALL, ALL, {0}, {0}, {0}]


@pytest.mark.parametrize("watched", [False, True])
def test_what_a_newcomer_made_before_it_pinned_itself_does_not_get_that_pin(
    placer, stranger, shield, watched, monkeypatch
):
    monkeypatch.setattr("rtaffinity.placement.shield._LONGEST_PAUSE_S", 10)
    monkeypatch.setattr("rtaffinity.placement.shield._CENSUS_CPU_SHARE", 1e-9)
    members = shield(placer, 1)
    placer.accept()
    placer.follow(members)  # The next look at every thread is far off.
    newcomer = stranger.ask("fork")
    helper = stranger.ask("thread")
    stranger.ask("pin", 1)
    if watched:
        until(lambda: placer.follow(members) == [] and 1 not in mask(newcomer))
    placer.release()
    assert (mask(newcomer), mask(helper)) == ({1}, ALL)


@pytest.mark.parametrize("cpu", [0, 1])
def test_what_a_stranger_made_before_it_pinned_itself_is_given_back(placer, stranger, shield, cpu):
    shield(placer, 1 - cpu)
    born = [stranger.ask("thread"), stranger.ask("child")]
    stranger.ask("pin", 1 - cpu)
    placer.release()
    assert [mask(tid) for tid in (stranger.pid, *born)] == [{1 - cpu}, ALL, ALL]


def test_the_helper_of_a_real_time_thread_that_is_left_alone_keeps_its_own_pin(placer, stranger, shield):
    stranger.ask("pin", 1)
    stranger.ask("fifo")
    shield(placer, 1)
    helper = stranger.ask("thread", *(rest := shielded(placer)))
    placer.release()
    assert (mask(stranger.pid), mask(helper)) == ({1}, rest)


@pytest.mark.usefixtures("cpusets_of_our_own")
@pytest.mark.parametrize("last_act", ["release", "move"])
def test_a_cpu_that_a_cpuset_lacks_for_a_while_is_not_lost(placer, hierarchy, stranger, shield, last_act):
    """From Linux 6.2 the kernel keeps what the shield asked for, though the mask does not show it."""
    home = hierarchy.cgroup_of(stranger.pid)
    hierarchy.create(container := posixpath.join(home, f"container-{stranger.pid}"))
    try:
        hierarchy.set_cpus(container, on(0, 1))
        hierarchy.move(stranger.pid, container)
        shield(placer, 1)
        hierarchy.set_cpus(container, on(0))
        if last_act == "release":
            placer.release()
        else:
            shield(placer, 0)
        hierarchy.set_cpus(container, on(0, 1))
        placer.release()
        assert mask(stranger.pid) == {0, 1}
    finally:
        hierarchy.move(stranger.pid, home)
        hierarchy.remove(container)


def test_a_folder_that_is_no_cgroup_gives_it_nothing_to_move(placer, control, stranger, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "tasks").write_text(f"{stranger.pid}\n")
    placer.apply({"control": on(1)}, {"control": control.whole(critical=True)}, {"shield": str(tmp_path)})
    assert mask(stranger.pid) == ALL


@pytest.mark.parametrize("kind", ["thread", "child"])
def test_a_newborn_does_not_get_the_pin_of_a_named_thread_on_the_same_cpus(placer, stranger, shield, kind):
    named = stranger.ask("thread", 1)
    shield(placer, 1, part=(0, stranger.only(named)))
    born = stranger.ask(kind)
    placer.release()
    assert (mask(named), mask(born)) == ({1}, ALL)


def test_an_orphan_is_given_back(placer, stranger, shield):
    shield(placer, 1)
    orphan = stranger.ask("orphan")
    assert 1 not in mask(orphan)
    placer.release()
    assert mask(orphan) == ALL


def test_a_newcomer_that_did_not_inherit_it_is_moved(placer, spawn, plant, stranger, shield):
    old = spawn()
    members = shield(placer, 1)
    placer.accept()
    plant.add(old.pid)
    newcomers = {old.pid: ALL, spawn(*plant.prefix).pid: ALL, stranger.ask("thread", 1): {1}}
    until(lambda: placer.follow(members) == [] and not any(1 in mask(tid) for tid in newcomers))
    placer.release()
    assert {tid: mask(tid) for tid in newcomers} == newcomers


def test_a_real_time_thread_with_a_pin_is_left_alone_and_named(placer, stranger, shield):
    pinned, roaming = stranger.ask("thread", 1), stranger.ask("thread")
    for tid in (pinned, roaming):
        stranger.ask("fifo", "by", tid)
    members = shield(placer, 1)
    placer.accept()
    (left,) = placer.shield.left
    assert left.startswith(f"thread {pinned} (") and left.endswith("a real-time thread that pinned itself")
    assert (mask(pinned), mask(roaming)) == ({1}, shielded(placer))
    assert placer.left_alone_by_shield([pinned, roaming, stranger.pid]) == {pinned}

    late = stranger.ask("thread", 1)
    until(lambda: placer.follow(members) and mask(late) != {1})
    stranger.ask("fifo", "by", late)
    until(lambda: placer.follow(members) and mask(late) == {1})
    assert len(placer.shield.left) == 2


def test_a_real_time_thread_that_only_inherits_a_pin_stays_off(placer, stranger, shield):
    stranger.ask("pin", 1)
    members = shield(placer, 1)
    placer.accept()
    stranger.ask("fifo", "by", job := stranger.ask("thread"))
    assert (placer.follow(members), mask(job)) == ([], shielded(placer))
    placer.release()
    assert mask(job) == {1}


def test_a_stranger_that_pins_itself_again_is_reported_and_is_no_drift(placer, stranger, shield):
    members = shield(placer, 1)
    placer.accept()
    stranger.ask("pin", 1)
    (problem,) = placer.follow(members)
    assert f"thread {stranger.pid} (" in problem and "put on CPUs 1 again" in problem
    assert (mask(stranger.pid), placer.drift()) == ({1}, [])

    shield(placer, 1)
    assert (mask(stranger.pid), placer.shield.left) == (shielded(placer), ())
    placer.release()
    assert mask(stranger.pid) == {1}


def test_a_task_that_starts_under_it_does_not_take_its_mask_for_a_pin(placer, run_dir, stranger, shield):
    shield(placer, 1)
    placer.accept()
    child = stranger.ask("child")
    inspector = Inspector(run_dir)
    assert (inspector.original_cpus(whole(child)), inspector.own_pins(whole(child))) == (ALL, {})

    members = shield(placer, 1, late=(1, whole(child)), part=(1, stranger.only(stranger.pid)))
    placer.accept()
    placer.follow(members)
    assert (mask(child), mask(stranger.pid)) == ({1}, {1})
    shield(placer, 1)
    placer.accept()
    until(lambda: placer.follow(members) == [] and mask(child) == mask(stranger.pid) == shielded(placer))
    placer.release()
    assert (mask(child), mask(stranger.pid)) == (ALL, ALL)


@pytest.mark.parametrize("settings_stay", [True, False])
def test_a_thread_that_a_task_takes_from_it_keeps_its_original(placer, stranger, shield, settings_stay):
    shield(placer, 1)
    placer.accept()
    if settings_stay:
        shield(placer, 0, named=(1, stranger.whole()))
    else:
        placer.apply({"named": on(1)}, {"named": stranger.whole()})
    placer.accept()
    placer.release()
    assert mask(stranger.pid) == ALL


def test_the_unnamed_child_of_a_critical_task_leaves_its_cpu(placer, plant, control, shield):
    plant.add(control.pid)
    members = shield(placer, 1)
    placer.accept()
    child = control.ask("child")
    until(lambda: placer.follow(members) == [] and mask(child) == shielded(placer))
    placer.release()
    assert (mask(child), mask(control.pid)) == (ALL, ALL)


def test_threads_born_while_it_moves_are_not_lost(placer, stranger, shield):
    stranger.ask("churn")
    for cpu in (1, 0, 1, 0):
        shield(placer, cpu)
        assert masks(stranger.pid) == {shielded(placer)}
    placer.release()
    assert masks(stranger.pid) == {ALL}


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 58])
def test_any_order_of_acts_ends_as_it_began(placer, control, stranger, shield, seed):
    chance, members = random.Random(seed), {"control": control.whole(critical=True)}
    expected = {stranger.pid: ALL} | {stranger.ask("thread", cpu): {cpu} for cpu in (0, 1)}
    acts = [
        lambda: shield(placer, chance.randrange(2)),
        lambda: shield(placer, chance.randrange(2), part=(0, stranger.only(chance.choice(stranger.tids)))),
        lambda: placer.apply({"control": on(chance.randrange(2))}, members),
        lambda: placer.follow(members),
        lambda: placer.in_force and placer.accept(),
        placer.revert,
        lambda: expected.update({stranger.ask(chance.choice(["thread", "child"])): ALL}),
    ]
    for _ in range(40):
        chance.choice(acts)()
    placer.release()
    assert {tid: mask(tid) for tid in expected} == expected


def test_a_kill_or_a_failure_at_any_write_loses_nothing(run_dir, control, stranger, shield):
    stranger.ask("thread", 0)
    before = state(control, stranger)
    with Placer(run_dir, masks_only=True) as placer:
        shield(placer, 1)
        placer.accept()
    accepted, halfway = state(control, stranger), 0

    def move_and_revert(placer):
        shield(placer, 0)
        placer.revert()

    for number in count():
        killed = dies_at_write(number, Placer(run_dir, masks_only=True), move_and_revert)
        halfway += len(masks(stranger.pid)) > 1 and any(1 in one for one in masks(stranger.pid))
        with Placer(run_dir, masks_only=True) as placer:
            assert state(control, stranger) == accepted, number
            with at_write(number, refuse):
                try:
                    move_and_revert(placer)
                except Error as error:
                    assert "No space left" in str(error)
        assert state(control, stranger) == accepted, number
        if not killed:
            break
    assert halfway, "it was killed between two of the shield's writes"
    with Placer(run_dir) as placer:
        placer.release()
    assert state(control, stranger) == before
