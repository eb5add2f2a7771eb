from contextlib import ExitStack

import pytest

from partitioner.lab import result_writer
from partitioner.lab.vm import session
from partitioner.system.paths import get_shipped_path


@pytest.fixture(scope="module")
def boot_lab(request):
    """Yield a function that boots a module-scoped host. It accepts the session's options, except `results`."""
    with ExitStack() as stack:

        def boot_host(spec, machine_config=session.DEFAULT_MACHINE_CONFIG, **options):
            results = stack.enter_context(result_writer.open_results_directory(request.path.stem, None))
            return stack.enter_context(session.boot_host(spec, results, machine_config, progress=print, **options))

        yield boot_host


@pytest.fixture(scope="module")
def demo_host(boot_lab):
    """A host booted with the demo's planned kernel arguments, with nothing applied. The spec is /root/spec.toml."""
    return boot_lab(get_shipped_path("examples/demo.toml"))
