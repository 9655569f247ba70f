"""A failure, an interrupt or a kill at every write, and records that cannot be trusted."""

import json
import os
import random
import threading
from itertools import count, cycle

import pytest

from rtaffinity.errors import Error
from rtaffinity.placement import Placer
from rtaffinity.placement.journal import VERSION, Journal
from tests.placement.faults import at_write, die, dies_at_write, interrupt, is_killed, refuse
from tests.placement.subjects import cpuset, mask, on, state

ACCEPTED = {"whole": on(0), "loop": on(1), "dropped": on(0)}
TRIAL = {"whole": on(1), "loop": on(0), "added": on(1)}


class Scene:
    """A pinned thread in a whole process, a thread alone, a task that a trial drops and one that it adds."""

    def __init__(self, spawn, run_dir):
        self.run_dir = run_dir
        self.subjects = first, second, third, fourth = [spawn() for _ in range(4)]
        first.ask("thread", 1)
        self.members = {
            "whole": first.whole(),
            "loop": second.only(second.ask("thread", 0)),
            "dropped": third.whole(),
            "added": fourth.whole(),
        }
        self.original = self.state()

    def state(self):
        return state(*self.subjects)

    def accept(self, placement):
        with Placer(self.run_dir) as placer:
            placer.apply(placement, self.members)
            placer.accept()
        return self.state()

    def release(self):
        with Placer(self.run_dir) as placer:
            placer.release()
        return self.state()


@pytest.fixture
def scene(spawn, run_dir):
    return Scene(spawn, run_dir)


@pytest.mark.parametrize("fault", [refuse, interrupt])
@pytest.mark.parametrize("accepted", [ACCEPTED, None])
def test_a_trial_is_whole_or_undone(scene, run_dir, fault, accepted):
    tried, _ = scene.accept(TRIAL), scene.release()
    before = scene.accept(accepted) if accepted else scene.original
    undone = set()
    with Placer(run_dir) as placer:
        for number in count():
            try:
                with at_write(number, fault) as hit:
                    placer.apply(TRIAL, scene.members)
            except (Error, KeyboardInterrupt):
                assert (scene.state(), placer.in_force) == (before, accepted), (number, hit)
                undone.update(hit)
            else:
                assert scene.state() == tried, (number, hit)
                placer.revert()
            if not hit:
                break
    assert undone >= {"write_bytes", "replace", "sched_setaffinity"}
    assert scene.release() == scene.original


def test_after_a_kill_at_any_write_of_a_trial_the_accepted_placement_returns(scene, run_dir):
    before, recoveries = scene.accept(ACCEPTED), set()
    for number in count():
        killed = dies_at_write(number, Placer(run_dir), lambda placer: placer.apply(TRIAL, scene.members))
        with Placer(run_dir) as placer:
            assert (scene.state(), placer.in_force) == (before, ACCEPTED), number
            recoveries.add(placer.recovered)
        if not killed:
            break
    assert recoveries == {
        None,
        "a trial was left unfinished; the tasks were returned to the accepted placement",
    }
    assert scene.release() == scene.original


def test_release_works_after_a_kill_at_any_write_of_a_whole_story(scene, run_dir, hierarchy):
    def story(placer):
        placer.apply(ACCEPTED, scene.members)
        placer.accept()
        placer.follow(scene.members | {"dropped": scene.members["added"]})
        placer.release()

    for number in count():
        killed = dies_at_write(number, Placer(run_dir), story)
        assert (scene.release(), hierarchy.find_own()) == (scene.original, []), number
        if not killed:
            break


def test_kills_at_random_moments_leave_an_accepted_placement(scene, run_dir):
    """RTAFFINITY_KILLS=500 makes a campaign of it."""
    chance, states = random.Random(0), [scene.accept(TRIAL), scene.accept(ACCEPTED)]

    delays_s = []

    def tune_until_killed():
        threading.Timer(delays_s[-1], die, [None]).start()
        with Placer(run_dir) as placer:
            for placement in cycle([TRIAL, ACCEPTED]):
                placer.apply(placement, scene.members)
                placer.accept()

    for _ in range(int(os.environ.get("RTAFFINITY_KILLS", 25))):
        delays_s.append(chance.uniform(0, 0.05))
        assert is_killed(tune_until_killed)
        with Placer(run_dir) as placer:
            assert scene.state() == states[[TRIAL, ACCEPTED].index(placer.accepted)]
    assert scene.release() == scene.original


def test_a_release_that_fails_can_be_repeated(scene, run_dir, hierarchy):
    for number in count():
        scene.accept(ACCEPTED)
        with Placer(run_dir) as placer, at_write(number, refuse) as hit:
            try:
                placer.release()
            except Error as error:
                assert "No space left" in str(error)
            else:
                assert scene.state() == scene.original, (number, hit)
        assert (scene.release(), hierarchy.find_own()) == (scene.original, []), (number, hit)
        if not hit:
            break


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_steps_ends_in_the_originals(scene, run_dir, seed):
    chance, usual = random.Random(seed), scene.original[scene.subjects[0].pid]
    with Placer(run_dir) as placer:
        for _ in range(40):
            placement = {
                task: chance.choice([on(0), on(1), on(0, 1)]) for task in chance.sample([*scene.members], 3)
            }
            match chance.randrange(6):
                case 0:
                    placer.accept()
                case 1:
                    placer.revert()
                case 2:
                    chance.choice(scene.subjects).ask(chance.choice(["thread", "child"]))
                case 3:
                    placer.follow(dict(scene.members))
                case _:
                    placer.apply(placement, scene.members)
            for task, cpus in (placer.in_force or {}).items():
                assert all(mask(thread.tid) == cpus for thread in scene.members[task].threads)
    after = scene.release()
    assert after == dict.fromkeys(after, usual) | scene.original


def test_a_full_disk_stops_trials_and_newcomers_but_no_undo(scene, run_dir, monkeypatch):
    def full(*_):
        refuse(None)

    before = scene.accept(ACCEPTED)
    with Placer(run_dir) as placer:
        with monkeypatch.context() as patch:
            patch.setattr("rtaffinity.placement.journal.write_atomically", full)
            with pytest.raises(Error, match=r"cannot write the undo record .*: No space left"):
                placer.apply(TRIAL, scene.members)
            placer.follow(scene.members | {"loop": scene.members["added"]})
            assert scene.state() == before
            placer.release()
        assert scene.state() == scene.original


def test_an_id_reused_while_nobody_watched_is_not_restored(scene, run_dir):
    scene.accept({"loop": on(1)})
    (loop,) = scene.members["loop"].threads
    journal = Journal(run_dir)
    record = journal.load().record
    record.processes[loop.pid].start_ticks -= 1
    journal.save(record)
    scene.release()
    assert mask(loop.tid) == {1}


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "flipped": lambda content: content.replace(b'"0"', b'"1"'),
    "noise": lambda content: random.Random(0).randbytes(300),
    "other JSON": lambda content: b"[1]\n{}",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_has_a_spare(scene, run_dir, damage):
    scene.accept(ACCEPTED)
    record = run_dir / "undo.json"
    record.write_bytes(DAMAGE[damage](record.read_bytes()))
    with Placer(run_dir) as placer:
        assert ("spare copy was used" in placer.recovered, placer.accepted) == (True, ACCEPTED)
    assert scene.release() == scene.original


@pytest.mark.parametrize("fate", ["damaged", "missing"])
def test_with_no_record_left_our_cpusets_are_still_removed(spawn, run_dir, cpusets_of_our_own, fate):
    subject = spawn()
    home = cpuset(subject.pid)
    with Placer(run_dir) as placer:
        placer.apply({"a": on(1)}, {"a": subject.whole()})
        placer.accept()
    for record in run_dir.glob("undo*"):
        record.write_text("{") if fate == "damaged" else record.unlink()

    with Placer(run_dir) as placer:
        assert fate in placer.recovered
        assert str(placer.release()) == "released 1 thread, 1 cpuset"
    assert (cpuset(subject.pid), mask(subject.pid)) == (home, os.sched_getaffinity(1))


def change_header(run_dir, **changes):
    for path in run_dir.glob("undo*.json"):
        head, body = path.read_text().splitlines(keepends=True)
        path.write_text(json.dumps(json.loads(head) | changes) + "\n" + body)


def test_a_record_from_another_boot_moves_nothing(scene, run_dir):
    before = scene.accept({"loop": on(1)})
    change_header(run_dir, boot_id="another")
    with Placer(run_dir) as placer:
        assert ("earlier boot" in placer.recovered, placer.accepted) == (True, None)
    assert scene.release() == before


def test_a_record_from_a_newer_version_is_refused_and_kept(scene, run_dir):
    scene.accept(ACCEPTED)
    change_header(run_dir, version=VERSION + 1)
    with pytest.raises(Error, match="from a newer rtaffinity"), Placer(run_dir):
        pass
    change_header(run_dir, version=VERSION)
    assert scene.release() == scene.original
