"""Programs from Debian, unmodified: the default scheduler, the hand rule and rtaffinity, in turns."""
