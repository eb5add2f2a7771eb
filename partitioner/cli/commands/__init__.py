"""One module for each command. Each module defines `command`."""
