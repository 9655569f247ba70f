"""What programs do about their own CPUs.

The kernel refuses a pin that lies wholly outside a thread's cpuset, and many a program then aborts. So a
cpuset also holds the CPUs that its task may ask for, and masks narrow it to the placement.
"""

from collections.abc import Callable, Iterable

from rtaffinity.placement.kernel import Mask, get_mask, now_ticks, possible_cpus, runs
from rtaffinity.placement.record import Original, ProcessEntry, Record, ThreadEntry
from rtaffinity.tasks.procfs import TICKS_PER_S

STARTUP_S = 30.0
"""A process this young may not yet have made its real-time threads, and can ask for any CPU."""
INFANCY_S = 5.0
"""A newcomer whose mask changes this soon after its birth is taken to have pinned itself."""
_JUST_BORN_S = 1.0
"""A thread that a trial finds this young counts as a newcomer too: services start together at boot."""


def started_by_ticks(record: Record) -> int:
    """Processes born after this are still starting."""
    return max(record.running_ticks, now_ticks() - int(STARTUP_S * TICKS_PER_S))


def cpus_wanted_by(process: ProcessEntry) -> Mask:
    """Its pin. If it pins its threads one by one, the next may be pinned anywhere."""
    originals = {thread.original for thread in process.threads.values()}
    # With isolcpus every service starts with PID 1's narrowed mask, which is no pin of its own.
    pins = {cpus if pinned and cpus != get_mask(1) else frozenset() for cpus, pinned in originals}
    return possible_cpus() if len(pins) > 1 else frozenset().union(*pins)


class Infants:
    """Newly placed threads, whose first change of mask is their own pin and not a rival's."""

    def __init__(self, room_of: Callable[[int], Mask]) -> None:
        self._room_of = room_of
        self._watched: dict[int, ThreadEntry] = {}
        self._pinned: set[int] = set()

    def watch(self, processes: Iterable[ProcessEntry], in_trial: bool) -> None:
        born_after_ticks = now_ticks() - (_JUST_BORN_S if in_trial else INFANCY_S) * TICKS_PER_S
        for process in processes:
            for tid, thread in process.threads.items():
                if thread.given and thread.start_ticks > born_after_ticks:
                    self._watched.setdefault(tid, thread)

    def excused(self) -> set[int]:
        """Those that may still pin themselves."""
        born_after_ticks = now_ticks() - INFANCY_S * TICKS_PER_S
        self._watched = {tid: t for tid, t in self._watched.items() if t.start_ticks > born_after_ticks}
        self._pinned &= self._watched.keys()
        return self._watched.keys() - self._pinned

    def note_pins(self) -> set[int]:
        """Take new pins for the originals. Returns the threads to place again."""
        pinned = set()
        for tid in self.excused():
            thread = self._watched[tid]
            if thread.given and (mask := get_mask(tid)) not in (thread.given, None):
                self._pinned.add(tid)
                if mask and runs(tid, thread.start_ticks):
                    if not mask >= self._room_of(tid):
                        thread.original = Original(mask, pinned=True)
                    thread.given = mask
                    pinned.add(tid)
        return pinned
