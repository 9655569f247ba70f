"""Learns from the kernel, without waiting, that a link has come, gone or changed."""

import errno
import socket
from pathlib import Path

_RTMGRP_LINK = 1


class LinkEvents:
    def __init__(self, netns: Path | None) -> None:
        """Listen in our own network namespace, or in the one that this file stands for."""
        kind = socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE
        if netns:
            from pyroute2.netns import create_socket  # Too slow and too large to load in the daemon.

            self._route: socket.socket = create_socket(str(netns), *kind, flags=0)
        else:
            self._route = socket.socket(*kind)
        try:
            self._route.bind((0, _RTMGRP_LINK))
        except BaseException:
            self._route.close()
            raise

    def happened(self) -> bool:
        """Whether any came since the last call. They are not decoded: sysfs is read again in any case."""
        happened = False
        while True:
            try:
                self._route.recv(1, socket.MSG_DONTWAIT)  # The rest of the datagram is dropped.
            except BlockingIOError:
                return happened
            except OSError as error:
                if error.errno != errno.ENOBUFS:  # So many came that some were lost.
                    raise
            happened = True

    def close(self) -> None:
        self._route.close()
