"""The privileges of this process."""

import os
import pwd
from itertools import pairwise

USER = "nobody"


def drop_privileges(*open_descriptors: int) -> None:
    """Switch to USER, and close all descriptors but the standard streams and `open_descriptors`.

    This is for a child that parses untrusted input. It must have loaded its lazy imports: USER may be unable to.
    """
    if os.geteuid() == 0:
        user = pwd.getpwnam(USER)
        os.setgroups([])
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
    # Any other descriptor, such as a connection to libvirt, would still carry root's privileges.
    bounds = [2, *sorted(open_descriptors), os.sysconf("SC_OPEN_MAX")]
    for below, above in pairwise(bounds):
        os.closerange(below + 1, above)
