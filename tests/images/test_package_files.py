import subprocess
import sys

from partitioner.images.package_files import copy_package


def test_copied_package_finds_its_shipped_files(tmp_path):
    copy_package(tmp_path / "partitioner")
    code = (
        "from partitioner.system.paths import get_shipped_path as path;"
        "print(path('schemas/scenario.json').resolve(strict=True))"
    )
    found = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=tmp_path, text=True)
    assert found == f"{tmp_path}/partitioner/_shipped/schemas/scenario.json\n"
