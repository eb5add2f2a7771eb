"""Times one command. It runs as a separate process, because a child inherits its parent's peak memory."""

import os
import sys
import time

start_time = time.monotonic()
child = os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ)
_, status, usage = os.wait4(child, 0)
with open(sys.argv[1], "w") as result:
    print(time.monotonic() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, file=result)
sys.exit(os.waitstatus_to_exitcode(status))
