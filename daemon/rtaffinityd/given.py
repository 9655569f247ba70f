"""The policy that mode enforce holds in place of the database's: the configured one, or the imported."""

from rtaffinity.config.values import Mode
from rtaffinity.errors import Error
from rtaffinity.node.given import Given, OtherHardware
from rtaffinity.node.node import Node
from rtaffinity.tasks.files import version_of
from rtaffinity.tuning.plant import Cause, Decision, Upset


class GivenPolicy:
    """Making one raises InputError if the configured file is bad, or cannot be held on this hardware.

    An imported file is no part of the configuration: a bad one is only reported, and a new one is noticed.
    """

    def __init__(self, node: Node) -> None:
        self._node, config = node, node.config
        self._imported = node.ground.memory.imported.to_hold
        self._follows_imports = config.mode is Mode.ENFORCE and not config.policy
        self._version: object = None
        self.current: Given | None = None
        if config.policy and config.mode is Mode.ENFORCE:
            self.current = self._fitting(Given(config.policy, node.view, node.ground.placer))
        self.refresh()

    def refresh(self) -> list[Upset]:
        if not self._follows_imports or (version := version_of(self._imported)) == self._version:
            return []
        self._version, self.current, node = version, None, self._node
        if version is None:
            return [Upset(Cause.HOST, "the imported policy was removed")]
        try:
            self.current = self._fitting(Given(self._imported, node.view, node.ground.placer))
        except Error as error:
            node.note(Decision("error", f"the imported policy is not held: {' '.join(str(error).split())}"))
            return []
        return [Upset(Cause.HOST, "a policy was imported")]

    def _fitting(self, given: Given) -> Given:
        if differences := given.differences(nics_too=False):
            raise OtherHardware(given.path, differences)
        for difference in given.differences():
            self._node.note(Decision("warning", f"{given.path} is held, although it differs in {difference}"))
        return given
