"""Learns from the kernel, without waiting, that a link has come, gone or changed."""

import errno
import os
from pathlib import Path


class LinkEvents:
    def __init__(self, netns: Path | None) -> None:
        """Listen in our own network namespace, or in the one that this file stands for."""
        # A single reading of the host has no use for pyroute2, which is slow to import.
        from pyroute2 import IPRoute
        from pyroute2.netlink.rtnl import RTMGRP_LINK

        self._route = IPRoute(netns=str(netns), flags=0) if netns else IPRoute()
        try:
            self._route.bind(groups=RTMGRP_LINK)
            os.set_blocking(self._route.fileno(), False)
        except BaseException:
            self._route.close()
            raise

    def happened(self) -> bool:
        """Whether any came since the last call. They are not decoded: sysfs is read again in any case."""
        happened = False
        while True:
            try:
                os.read(self._route.fileno(), 1)  # The rest of the datagram is dropped.
            except BlockingIOError:
                return happened
            except OSError as error:
                if error.errno != errno.ENOBUFS:  # So many came that some were lost.
                    raise
            happened = True

    def close(self) -> None:
        self._route.close()
