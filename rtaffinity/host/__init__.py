"""What Linux says of this machine: its CPUs, its network interfaces and where they interrupt."""

from rtaffinity.host.fingerprint import Fingerprint
from rtaffinity.host.host import Host, Nic, Queue
from rtaffinity.host.irqs import Irq
from rtaffinity.host.watcher import HostWatcher, read_host

__all__ = ["Fingerprint", "Host", "HostWatcher", "Irq", "Nic", "Queue", "read_host"]
