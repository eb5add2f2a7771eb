import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from partitioner.model.finding import CannotRun
from partitioner.system.host import System
from partitioner.system.threads import read_thread


def test_system_with_other_root_refuses_live_operations(tmp_path):
    system = System(tmp_path)
    for action in (
        lambda: system.run_command("true"),
        lambda: system.set_affinity(0, frozenset({0})),
        system.get_libvirt_uri,
    ):
        with pytest.raises(CannotRun):
            action()


def test_write_attribute_creates_no_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        System(tmp_path).write_attribute("/attribute", "1")


def test_failed_save_keeps_old_content_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    system = System(tmp_path)
    system.save_file("/state/file", b"old")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError):
        system.save_file("/state/file", b"new")
    assert (system.read_text("/state/file"), system.list_directory("/state")) == ("old", ["file"])


def test_read_thread_matches_kernel_state():
    thread = read_thread(System(), os.getpid(), os.getpid())
    assert (thread.cpus, thread.fifo, thread.kernel) == (os.sched_getaffinity(0), None, False)
    assert thread.last_cpu in thread.cpus


def test_concurrent_saves_publish_complete_content_and_keep_other_files(tmp_path):
    system = System(tmp_path)
    system.save_file("/.page.new", b"the user's file")
    contents = [bytes([index]) * 4096 for index in range(200)]

    def save_and_read(content):
        system.save_file("/page", content)
        return system.read_bytes("/page")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(save_and_read, contents)) <= set(contents)
    assert (system.list_directory("/"), system.read_text("/.page.new")) == ([".page.new", "page"], "the user's file")


def test_save_accepts_longest_file_name(tmp_path):
    System(tmp_path).save_file(f"/{'x' * 255}", b"content")
    assert (tmp_path / ("x" * 255)).read_bytes() == b"content"
