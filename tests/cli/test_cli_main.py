import subprocess
import sys
import types

import pytest

from kvflow.cli.main import COMMANDS, main
from kvflow.errors import ConfigError


@pytest.fixture
def install(monkeypatch):
    def install(run):
        module = types.SimpleNamespace(
            add_arguments=lambda parser: parser.add_argument("--code", type=int), run=run
        )
        monkeypatch.setitem(sys.modules, "demo_command", module)
        monkeypatch.setitem(COMMANDS, "demo", ("demo_command", "A demonstration."))
        monkeypatch.setitem(COMMANDS, "absent", ("no_such_module", "Never imported."))

    return install


def test_only_the_chosen_command_is_imported(install, capsys):
    install(lambda args: args.code)
    assert main(["demo", "--code", "7"]) == 7
    assert main([]) == main(["--help"]) == 0
    assert "Never imported." in capsys.readouterr().out
    assert main(["demo", "--code", "x"]) == main(["unknown"]) == 2


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (ConfigError("bad\n\x1b[2Jname"), 2, "kvflow: error: bad\\n\\x1b[2Jname\n"),
        (PermissionError(13, "Denied", "out.svg"), 2, "kvflow: error: out.svg: Denied\n"),
        (ExceptionGroup("", [ExceptionGroup("", [ConfigError("bad")])]), 2, "kvflow: error: bad\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_expected_errors_show_no_traceback(install, capsys, error, code, message):
    def run(args):
        raise error

    install(run)
    assert main(["demo"]) == code
    assert capsys.readouterr().err == message


def test_a_bug_is_not_hidden(install):
    install(lambda args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["demo"])


@pytest.mark.parametrize("module", ["kvflow", "kvflow.cli.main"])
def test_runs_as_a_module(module):
    output = subprocess.check_output([sys.executable, "-Pm", module, "--version"], text=True)
    assert output.startswith("kvflow ")


def test_a_closed_pipe_is_quiet():
    code = """
import sys
from kvflow.cli.main import COMMANDS, main
def add_arguments(parser): pass
def run(args):
    while True: print("row")
COMMANDS["rows"] = ("__main__", "")
sys.exit(main(["rows"]))
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-Pc", code], stdout=pipe, stderr=pipe) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
