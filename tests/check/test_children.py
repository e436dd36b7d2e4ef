"""Real child processes start wherever Python does, and what they print can be read."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from support.harness import ROOT, posix

from mxr_cache.provider.advice import advise
from mxr_cache.system.process import Children


@pytest.mark.parametrize("terminal", [True, False])
def test_elapsed_time_shows_on_a_terminal_only(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    assert Children(dict(os.environ), show_time=True).call(os.getppid, "work") != os.getppid()
    assert ("\rwork: " in capsys.readouterr().err) == terminal


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_log_in_utf_16_as_on_windows_is_readable_and_finds_its_cure(encoding):
    line = "\x1b[1;31m[E:onnxruntime] HIP failure 101: invalid device ordinal\x1b[m\r\n".encode(encoding)
    failure = Children(dict(os.environ)).call(partial(exec, f"import os; os.write(2, {line!r}); os._exit(3)"), "work")
    assert failure.text.endswith("Its last lines: [E:onnxruntime] HIP failure 101: invalid device ordinal")
    assert "HIP has no GPU of this number" in advise(failure.text)


@pytest.mark.windows
def test_an_applications_own_modules_do_not_hide_pythons(tmp_path, monkeypatch):
    for name in ("types", "pickle", "select", "_ctypes"):  # the last two are extension modules
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the application\\'s own')")
    monkeypatch.syspath_prepend(tmp_path)
    assert Children(dict(os.environ)).call_in_child(partial(max, 1, 2), "work") == 2


@posix
def test_a_python_that_ignores_pythonpath_as_the_embeddable_one_does(tmp_path):
    python = tmp_path / "python"
    python.symlink_to(os.path.realpath(sys.executable))
    standard = Path(os.__file__).parent
    (tmp_path / "python._pth").write_text(f"{standard}\n{standard / 'lib-dynload'}\n")
    code = """import functools, os, sys
assert sys.flags.isolated
sys.path += sys.argv[1:]
from mxr_cache.system.process import Children
print(Children(dict(os.environ)).call_in_child(functools.partial(max, 1, 2), "work"))"""
    result = subprocess.run([python, "-c", code, ROOT, *sys.path], capture_output=True, text=True)
    assert result.stdout.strip() == "2", result.stderr
