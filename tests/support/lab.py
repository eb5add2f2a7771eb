"""Helpers for the tests that boot a lab host."""

import json
import subprocess

from partitioner.images import cache, python_runtime
from partitioner.lab.image import root as image_root
from partitioner.lab.image import rtpart_disk


def run_rtpart(host, arguments, code=0):
    done = host.run(f"rtpart {arguments} --json")
    assert done.code == code, done.out + done.err
    return json.loads(done.out)


def get_json_codes(output):
    return [finding["code"] for finding in output["findings"]]


def copy_lab_cache(directory):
    """Fill `directory` as an XDG_CACHE_HOME with the default image and no snapshot, like a restored CI cache."""
    built = image_root.obtain_image(print)
    runtime = [python_runtime.obtain_runtime(print).parent, rtpart_disk.obtain_runtime_disk(built, print).parent]
    entries = [built.directory, *runtime, *cache.get_cache_directory().glob("images/survey-*")]
    (directory / "rtpart/images").mkdir(parents=True)
    subprocess.run(["cp", "-a", "--reflink=auto", *entries, directory / "rtpart/images"], check=True)
    return directory
