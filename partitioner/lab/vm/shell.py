"""A root shell in the lab host, on its second serial port."""

import os
import selectors
import shlex
import termios
import tty
from contextlib import suppress
from threading import Event, Thread

from partitioner.lab.vm.host import Host

_TIMEOUT_S = 86400


def attach_terminal(host: Host, keyboard: int, screen: int) -> int:
    """Connect the descriptors `keyboard` and `screen` to a shell in `host`, and return its exit code."""
    columns, rows = os.get_terminal_size(screen)
    login = f"stty rows {rows} cols {columns} && exec bash -l"
    terminal_type = shlex.quote(os.environ.get("TERM", "vt220"))
    is_finished = Event()
    relay = Thread(target=_relay_bytes, args=[keyboard, screen, host.terminal.fileno(), is_finished], daemon=True)
    saved_attributes = termios.tcgetattr(keyboard)
    tty.setraw(keyboard)
    relay.start()
    try:
        command = f"TERM={terminal_type} setsid --wait --ctty sh -c '{login}' <>/dev/ttyS1 >&0 2>&0"
        return host.run(command, _TIMEOUT_S).code
    finally:
        is_finished.set()
        relay.join(5)
        termios.tcsetattr(keyboard, termios.TCSADRAIN, saved_attributes)


def _relay_bytes(keyboard: int, screen: int, port: int, is_finished: Event) -> None:
    with selectors.DefaultSelector() as selector, suppress(OSError):
        selector.register(keyboard, selectors.EVENT_READ, port)
        selector.register(port, selectors.EVENT_READ, screen)
        while (ready := selector.select(0.1)) or not is_finished.is_set():
            for key, _ in ready:
                if not (data := os.read(key.fd, 4096)):
                    return
                os.write(key.data, data)
