"""A simulated node under the real supervisor."""

from rtaffinityd.supervisor import Supervisor

from rtaffinity.config.values import Mode
from rtaffinity.node.memory import Held
from tests.tuning.simulated import SimulatedPlant


class SimulatedSite(SimulatedPlant):
    held = pause = rival = flaw = miss = None
    has_given_policy = False

    def __init__(self, behave, mode=Mode.TUNE, **options):
        super().__init__(behave, **options)
        self.restart(mode)

    def restart(self, mode=Mode.TUNE):
        self.supervisor = Supervisor(self, self.job, mode, self.now_s)

    def live(self, seconds, until=lambda: False):
        """Returns how long it took."""
        start_s = self.now_s
        while self.now_s < start_s + seconds and not until():
            self.supervisor.step(self.tick())
        return self.now_s - start_s

    @property
    def state(self):
        return self.supervisor.state[0]

    def events(self, name):
        return [decision for decision in self.decisions if decision.event == name]

    @property
    def level(self):
        return self.phases.level

    @property
    def is_trying(self):
        return bool(self.trial)

    def remember(self, miss):
        self.miss = miss

    def accept(self, experience):
        self.hold(Held.of(experience))

    def hold(self, held, soon=True):
        if held.placement != (self.trial or self.accepted):
            self.apply(held.placement)
        self.held, self.accepted, self.trial = held, held.placement, None

    def recall(self, scenario):
        return next((known for known in self.stored if known.solves(scenario)), None)

    def rest(self):
        pass
