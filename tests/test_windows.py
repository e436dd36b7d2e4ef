"""What only Windows Python can show. CI runs these under Wine."""

import os
import sys
from dataclasses import replace

import harness
import models
import pytest
from harness import CPU, ODD, app, check, entries, finish, start_script
from test_discovery import as_powershell_prints

import mxr_cache_example as script

pytestmark = [pytest.mark.windows, pytest.mark.skipif(os.name != "nt", reason="needs Windows Python")]
POWERSHELL = """
import pathlib, sys
assert "Get-AppxPackage -Name '*WinML.AMD.GPU.EP*' |" in sys.argv[-1], sys.argv
sys.stdout.buffer.write(pathlib.Path(sys.argv[0]).with_name("answer").read_bytes())
"""
WINDOWSML = """
import pathlib, shutil, types
def ensure_ready(): shutil.copy("after installing", pathlib.Path(__file__).with_name("answer"))
class EpCatalog:
    def find_all_providers(self):
        return [types.SimpleNamespace(name="AMDGPUExecutionProvider", ensure_ready=ensure_ready)]
"""


@pytest.fixture
def windows(standin, tmp_path):
    """A back end whose powershell.exe prints the file `answer`, and whose windowsml changes that answer."""
    from distlib.scripts import ScriptMaker

    (tools := tmp_path / "tools").mkdir()
    (tmp_path / "powershell.py").write_text("#!python" + POWERSHELL)
    maker = ScriptMaker(str(tmp_path), str(tools))
    maker.executable = sys.executable
    maker.make("powershell.py")
    (tools / "windowsml.py").write_text(WINDOWSML)
    (tools / "answer").write_bytes(b"")
    paths = {"PATH": f"{tools};{os.environ['PATH']}", "PYTHONPATH": f"{standin.env['PYTHONPATH']};{tools}"}
    return replace(standin, library=None).with_env(**paths)


def package(tmp_path, version, works=True):
    folder = tmp_path / ODD / f"Microsoft.WinML.AMD.GPU.EP.2_{version}_x64__8wekyb3d8bbwe"
    library = harness.standin(folder / "ExecutionProvider").library
    if not works:
        library.write_text("not a DLL")
    return {version: folder}


def test_from_the_powershell_call_to_the_library(windows, model, cache, tmp_path):
    broken, good = package(tmp_path, "1.8.100.0", works=False), package(tmp_path, "1.8.65.0")
    (tmp_path / "tools" / "answer").write_bytes(as_powershell_prints(package(tmp_path, "1.8.9.0") | good | broken))
    result = check(windows, model, "--mode", "cache_dir")
    assert result.code == 0 and "1.8.100.0" in result.json["notes"][0]
    assert result.json["provider"]["library"] == str(good["1.8.65.0"] / "ExecutionProvider" / "amdgpu-ep.dll")
    assert app(windows, model, cache)["providers"][0] == "AMDGPUExecutionProvider"
    (tmp_path / "tools" / "answer").write_bytes(as_powershell_prints(broken))
    result = check(windows, model)
    assert result.code == 2 and "installed but cannot be used" in result.err


def test_nothing_is_installed_without_the_flag(windows, model, tmp_path):
    (tmp_path / "after installing").write_bytes(as_powershell_prints(package(tmp_path, "2.0.1.0")))
    assert "--install-ep installs it" in check(windows, model).json["provider"]["fallback_reason"]
    assert check(windows, model, "--install-ep", "--mode", "cache_dir").json["provider"]["name"] == "amdgpu"


def test_a_catalog_that_does_not_load(windows, model, tmp_path):
    (tmp_path / "tools" / "windowsml.py").write_text("raise FileNotFoundError('no DLL')")
    result = check(windows, model, "--install-ep")
    assert result.code == 2 and "no DLL" in result.err and "24H2" in result.err


def test_a_pipe_in_the_ansi_code_page(tmp_path):
    result = finish(start_script(CPU.with_env(PYTHONUTF8="0"), models.dense(tmp_path / ODD / "model.onnx")))
    assert result.code == 0 and r"\u6a21\u578b" in result.out


def test_a_damaged_entry_that_a_session_has_open_is_passed_over(model, cache):
    session = script.cached_session(model, cache, provider="cpu")
    (old,) = entries(cache)
    (old / "optimized.onnx").write_bytes(b"damaged")
    assert [app(CPU, model, cache)["outcomes"] for _ in range(2)] == [["miss"], ["hit"]]
    assert (old / "manifest").exists() and session.get_inputs()


def test_without_short_names_a_relative_path_serves(monkeypatch, tmp_path):
    (tmp_path / ODD).mkdir()
    monkeypatch.setattr(script, "narrow", str)
    with pytest.raises(ValueError, match="ASCII path"):
        script.provider_path(tmp_path / ODD / "entry", script.AMDGPU_EP)
    monkeypatch.chdir(tmp_path / ODD)
    assert script.provider_path(tmp_path / ODD / "entry", script.AMDGPU_EP) == "entry"
