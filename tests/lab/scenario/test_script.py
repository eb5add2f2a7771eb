import subprocess

import pytest

from partitioner.lab.scenario.script import LINE_FILE, Script


def run_shell(text):
    done = subprocess.run(["/bin/sh", "-c", text], capture_output=True, text=True, timeout=30)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# title\ntrue\n\n  false  \necho unreached\n", "line 4: false"),
        ("cat <<EOF\nfi\n# text\n\nEOF\nexit 3", "line 6: exit 3"),
        ("echo a \\\n  b\necho 'c\nd' |\n  grep e", "lines 3-5: echo 'c"),
        ("true ||\n  echo unreached\nfalse", "line 3: false"),
        ("f()\n{\n  echo $1\n}\nf a\nfor i in 1 2; do\n  test $i = 1\ndone", "lines 6-8: for i in 1 2; do"),
        ("set +e\n(exit 5)\ncode=$?\nexit $code", "line 4: exit $code"),
        ("! true\necho $?\nset -- a b\necho $2 $#\nfalse", "line 5: false"),
        ("trap 'echo cleanup' EXIT\nset -Cu\ncase a in\na) echo a;;\nesac\nno-such-command", "line 6: no-such-command"),
        ("sleep 0 &\nwait $!\necho a \\\n\nfalse", "lines 3-5: echo a \\"),
    ],
)
def test_instrumented_script_behaves_identically_and_records_failing_command(tmp_path, text, expected):
    script, line_file = Script(text), tmp_path / "line"
    assert run_shell(script.render_instrumented().replace(LINE_FILE, str(line_file))) == run_shell(f"set -e; {text}")
    assert script.describe_command(line_file.read_text()) == expected


def test_script_runs_when_line_file_is_unwritable(tmp_path):
    text = Script("echo a\necho b").render_instrumented().replace(LINE_FILE, str(tmp_path / "absent/line"))
    assert run_shell(text) == (0, "a\nb\n", "")
