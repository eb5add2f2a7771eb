"""`call.py FUNCTION ARGUMENT...` calls one function of partitioner.api, and prints the seconds of that call alone."""

import sys
import time
from functools import partial

from partitioner import api

name, *arguments = sys.argv[1:]
function = getattr(api, name)
if name == "audit":
    from modelled import load_model

    host = load_model(arguments.pop())
    api.System = lambda: host
elif name == "measure":
    function = partial(function, bare_metal=True, duration="1s", period=arguments.pop())
start_time, start_cpu_time = time.monotonic(), time.process_time()
function(*arguments)
print(time.monotonic() - start_time, time.process_time() - start_cpu_time)
