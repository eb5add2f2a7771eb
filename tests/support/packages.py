"""The Debian packages of this checkout, and a lab host without the lab's own rtpart."""

import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from partitioner import __version__
from partitioner.images.python_runtime import SITE_PACKAGES
from partitioner.lab.image.rtpart_disk import RUNTIME_MOUNT
from partitioner.system.installation import PACKAGE_DIRECTORY
from tests.support.data import PROJECT

REMOVE_LAB_INSTALLATION = f"""
set -e; umount {RUNTIME_MOUNT}/{SITE_PACKAGES}/partitioner {RUNTIME_MOUNT}; rm -r {PACKAGE_DIRECTORY} /usr/bin/rtpart
"""


@cache
def _build_packages():
    directory = TemporaryDirectory(prefix="rtpart-deb-")
    subprocess.run([sys.executable, "-m", "scripts.debian", "--out", directory.name], cwd=PROJECT, check=True)
    return directory


def get_package(name="rtpart"):
    """Return the path of a package, which is built once in each pytest process."""
    return Path(_build_packages().name, f"{name}_{__version__}_amd64.deb")
