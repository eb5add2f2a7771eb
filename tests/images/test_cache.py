import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

from partitioner.images import cache


def make_builder(text):
    return lambda directory: (directory / "file").write_text(text)


def test_entry_is_built_once_per_recipe():
    def obtain_text(recipe, text, **options):
        return (
            cache.obtain_entry(cache.locate_entry("kind", recipe), make_builder(text), print, **options) / "file"
        ).read_text()

    assert [obtain_text(1, "a"), obtain_text(1, "b"), obtain_text(2, "c"), obtain_text(1, "d", refresh=True)] == [
        "a",
        "a",
        "c",
        "d",
    ]


def test_interrupted_build_leaves_nothing_and_keeps_old_entry():
    def build_and_interrupt(directory):
        make_builder("half")(directory)
        raise KeyboardInterrupt

    old, new = (
        cache.obtain_entry(cache.locate_entry("kind", 1), make_builder("old"), print),
        cache.locate_entry("kind", 2),
    )
    for directory in (old, new):
        with pytest.raises(KeyboardInterrupt):
            cache.obtain_entry(directory, build_and_interrupt, print, refresh=True)
    assert [path.read_text() for path in cache.get_cache_directory().rglob("file")] == ["old"]
    assert not new.exists()


def test_second_job_waits_for_first_and_builds_nothing():
    directory, building, waiting = cache.locate_entry("kind", 1), Event(), Event()

    def build_after_waiter(draft):
        building.set()
        assert waiting.wait(60)
        make_builder("first")(draft)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(cache.obtain_entry, directory, build_after_waiter, print)
        assert building.wait(60)
        cache.obtain_entry(directory, make_builder("second"), lambda _: waiting.set())
    assert (first.result() / "file").read_text() == "first"


def test_sweep_removes_only_directories_of_dead_jobs():
    with cache.open_scratch_directory() as live:
        dead = live.with_name("dead")
        dead.mkdir()
        assert cache.remove_stale_scratch() == ([dead], [live])
        assert live.exists() and not dead.exists()


def test_leftovers_of_killed_build_are_removed():
    directory = cache.locate_entry("kind", 1)
    (cache.get_cache_directory() / "scratch" / directory.name / "draft/half").mkdir(parents=True)
    cache.obtain_entry(directory, make_builder("whole"), print)
    assert {path.name for path in cache.get_cache_directory().rglob("*")} == {
        "images",
        "scratch",
        directory.name,
        "file",
    }


def test_trim_keeps_most_recent_entries_and_other_kinds():
    directories = [
        cache.obtain_entry(cache.locate_entry(kind, age), make_builder(""), print) for age, kind in enumerate("aaaab")
    ]
    for age, directory in enumerate(directories):
        os.utime(directory, (1000 - age, 1000 - age))
    cache.touch_entry(directories[3])
    cache.trim_entries("a", 2)
    assert [directory.exists() for directory in directories] == [True, False, False, True, True]
    cache.trim_entries("a", 0)
    assert [directory.exists() for directory in directories] == [False, False, False, True, True]


@pytest.mark.parametrize("value", ["", "relative"])
def test_empty_or_relative_cache_home_is_ignored(monkeypatch, value):
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    assert cache.get_cache_directory() == Path.home() / ".cache/rtpart"
