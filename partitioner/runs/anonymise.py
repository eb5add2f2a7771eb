"""Anonymised copies of runs. Each identifier gets one placeholder, so runs of one machine remain comparable."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from partitioner.model.codec import encode_json
from partitioner.model.finding import Finding, Refused, make_error, make_note, make_warning
from partitioner.runs.format import (
    ATTEMPTS,
    EXPERIMENT,
    MANIFEST,
    RUNS,
    Run,
    describe_file,
    get_run_directory,
    read_document,
    read_run,
)
from partitioner.runs.scrubber import Scrubber
from partitioner.system.outputs import check_free, save_result


def anonymise_runs(path: Path, output_directory: Path) -> tuple[list[Path], list[Finding]]:
    """Copy the run or experiment at `path` to `output_directory`: only manifests and the files that they list.

    Return the copies, and findings for what was omitted or remains to be reviewed.
    """
    directory = get_run_directory(path)
    run_directories = sorted(entry for entry in directory.glob(f"{RUNS}/*") if entry.is_dir())
    runs = {
        run_directory: read_run(run_directory)[0]
        for run_directory in ([directory] if (directory / MANIFEST).exists() else run_directories or [directory])
    }
    if unfinished := [run_directory for run_directory, run in runs.items() if not run.files]:
        message = f"{unfinished[0]} has not ended, or was killed, so it has no list of files"
        raise Refused(make_error("run-incomplete", message, "wait for it, or measure again"))
    check_free(output_directory)
    # Without its manifest, an experiment with missing runs would appear complete.
    experiment = [directory / EXPERIMENT] if directory not in runs and (directory / EXPERIMENT).is_file() else []
    listed = (
        run_directory / name
        for run_directory, run in runs.items()
        for name in (MANIFEST, *run.files)
        if name.endswith(".json")
    )
    documents = {file: read_document(file, object) for file in (*listed, *experiment)}
    scrubber = Scrubber(documents.values())
    for file in experiment:
        save_result(output_directory / EXPERIMENT, encode_json(scrubber.scrub_data(documents[file])))
    copies = [
        output_directory
        if run_directory == directory
        else output_directory / RUNS / scrubber.scrub_text(run_directory.name)
        for run_directory in runs
    ]
    for (source, run), copy in zip(runs.items(), copies, strict=True):
        copy.mkdir(parents=True, exist_ok=True)
        files = dict(run.files)
        for name in run.files:
            if name.endswith(".npy"):
                shutil.copyfile(source / name, copy / name)
                continue
            if name.endswith(".json"):
                save_result(copy / name, encode_json(scrubber.scrub_data(documents[source / name])))
            else:
                save_result(copy / name, scrubber.scrub_text((source / name).read_text("utf-8", "replace")).encode())
            files[name] = describe_file(copy / name)
        clean = msgspec.convert(scrubber.scrub_data(documents[source / MANIFEST]), Run)
        save_result(copy / MANIFEST, encode_json(replace(clean, files=files)))
    return copies, list(_list_for_review(directory, scrubber))


def _list_for_review(directory: Path, scrubber: Scrubber) -> Iterator[Finding]:
    for attempt in sorted(directory.glob(f"{ATTEMPTS}/*")):
        message = f"{attempt} is an attempt that the experiment did not accept"
        yield make_note("run-skipped", message, "anonymise it separately, if you want to share it")
    remedy = "search the copy for these before you share it"
    if tokens := scrubber.ambiguous_tokens:
        message = (
            f"{', '.join(tokens)}: removed from their own fields only, as they are also VM names, versions or keys"
        )
        yield make_warning("review-needed", message, remedy)
    vm_names = f" ({', '.join(sorted(scrubber.vm_names))})" if scrubber.vm_names else ""
    message = (
        f"the copy keeps the names of VMs{vm_names}, the plan, networks, ports, arms and tasks; "
        "kernel arguments; versions; and the hardware's models"
    )
    yield make_note("review-needed", message, remedy)
