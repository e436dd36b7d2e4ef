"""What only Windows Python can show. CI runs these under Wine."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import harness, models
from support.harness import CPU, ODD, app, check, entries, finish, released, said, start_script

import mxr_cache
from mxr_cache.provider import sessions
from mxr_cache.provider.sessions import provider_path
from mxr_cache.provider.setup import AMDGPU_EP

pytestmark = [pytest.mark.windows, pytest.mark.skipif(os.name != "nt", reason="needs Windows Python")]
WINDOWSML = """
import os, types
EpReadyState = types.SimpleNamespace(NotPresent=2)
def ensure_ready():
    os.environ["STANDIN_DEPENDENCY"] = "taken"
    for name in os.listdir("store") if os.path.exists("store") else ():
        os.rename(f"store/{name}", os.path.join(os.environ["STANDIN_PACKAGES"], name))
class EpCatalog:
    def find_all_providers(self):
        state = int(os.environ.get("READY_STATE", 1))
        return [types.SimpleNamespace(name="AMDGPUExecutionProvider", ready_state=state, ensure_ready=ensure_ready)]
"""


@pytest.fixture
def windows(standin, tmp_path):
    """A back end whose kernel32 knows the packages in the folder ODD, and whose windowsml installs those in `store`."""
    for name in ("tools", ODD):
        (tmp_path / name).mkdir()
    (tmp_path / "tools" / "windowsml.py").write_text(WINDOWSML)
    path = f"{standin.env['PYTHONPATH']};{tmp_path / 'tools'}"
    return replace(standin, library=None).with_env(PYTHONPATH=path, STANDIN_PACKAGES=tmp_path / ODD)


def package(parent, version, family="Microsoft.WinML.AMD.GPU.EP.2"):
    return harness.standin(parent / f"{family}_{version}_x64__8wekyb3d8bbwe" / "ExecutionProvider").library


def test_the_newest_package_that_works_is_used(windows, model, tmp_path):
    package(tmp_path / ODD, "1.8.9.0")
    package(tmp_path / ODD, "1.8.100.0").write_text("not a DLL")
    good = package(tmp_path / ODD, "1.8.65.0", "MicrosoftCorporationII.WinML.AMD.GPU.EP.1.8")
    result = check(windows, model, "--mode", "cache_dir")
    assert result.code == 0 and "1.8.100.0" in result.json["notes"][0]
    assert result.json["provider"]["library"] == str(good)


def test_a_hit_starts_no_process_and_an_updated_package_is_noticed(windows, model, cache, tmp_path):
    package(tmp_path / ODD, "1.8.64.0")
    mirrored = windows.with_env(STANDIN_GPUS="1m,0", STANDIN_ONNXRUNTIME="1.30.1")
    cold, warm = (app(mirrored, model, cache, scenario="audited") for _ in range(2))
    assert (len(cold["children"]), warm["children"], warm["outcomes"]) == (3, [], ["hit"])  # list, try, compile
    package(tmp_path / ODD, "1.8.65.0").write_text("AMD stand-in, updated")
    assert said(app(mirrored, model, cache), "miss: changed: ")


def test_powershell_is_asked_by_its_own_path_only_when_kernel32_finds_nothing(windows, model, cache):
    seen = app(windows, model, cache, scenario="audited")
    assert [child.lower().split(" -")[0] for child in seen["children"]] == [
        os.path.expandvars(r"%SystemRoot%\System32\WindowsPowerShell\v1.0\powershell.exe").lower()
    ]
    assert said(seen, "Running on the CPU") and said(seen, "DirectML")


def test_nothing_is_installed_without_the_flag(windows, model, tmp_path):
    package(tmp_path / "store", "2.0.1.0")
    assert "--install-ep installs it" in check(windows, model).json["provider"]["fallback_reason"]
    assert check(windows, model, "--install-ep", "--mode", "cache_dir").json["provider"]["name"] == "amdgpu"


def test_a_denied_library_goes_through_the_catalog_which_downloads_nothing(windows, model, cache, tmp_path):
    package(tmp_path / ODD, "1.8.65.0")
    denied = windows.with_env(STANDIN_DENIED="1")
    assert app(denied, model, cache)["providers"][0] == "AMDGPUExecutionProvider"
    assert "Windows denies" in check(denied.with_env(READY_STATE="2"), model).json["error"]


def test_a_variable_that_native_code_set_is_hidden(standin, model, cache, tmp_path):
    versions = [str(models.dense(tmp_path / f"{seed}.onnx", seed)) for seed in (0, 1)]
    seen = app(standin, model, cache, scenario="native_variable", versions=versions)
    assert seen["y"] == [models.expected(0), models.expected(1)] and not list(tmp_path.glob("*.mxr"))


def test_workers_inherit_the_plugins_variable_and_still_hit(standin, model, cache):
    assert app(standin, model, cache, scenario="with_worker")["worker"]["outcomes"] == ["hit"]


def test_what_a_released_worker_stored_under_that_variable_still_opens(standin, model, cache):
    worker = standin.with_env(MIGRAPHX_MLIR_USE_SPECIFIC_OPS="dot,convolution,fused,attention")
    app(released(worker), model, cache)
    assert [app(backend, model, cache)["outcomes"] for backend in (worker, standin)] == [["hit"]] * 2


def test_a_catalog_that_does_not_load(windows, model, tmp_path):
    (tmp_path / "tools" / "windowsml.py").write_text("raise FileNotFoundError('no DLL')")
    result = check(windows, model, "--install-ep")
    assert result.code == 2 and "no DLL" in result.err and "24H2" in result.err


def test_a_pipe_in_the_ansi_code_page(tmp_path):
    result = finish(start_script(CPU.with_env(PYTHONUTF8="0"), models.dense(tmp_path / ODD / "model.onnx")))
    assert result.code == 0 and r"\u6a21\u578b" in result.out


def test_a_damaged_entry_that_is_in_use_is_passed_over_and_removed_later(model, cache):
    session = mxr_cache.cached_session(model, cache, provider="cpu")
    (old,) = entries(cache)
    (old / "optimized.onnx").write_bytes(b"damaged")
    with open(old / "optimized.onnx", "rb"):
        assert [app(CPU, model, cache)["outcomes"] for _ in range(2)] == [["miss"], ["hit"]]
    assert (old / "manifest.json").exists() and session.run(None, {"x": [[1.0] * 32]})[0].tolist() == models.expected(0)
    del session
    assert mxr_cache.main(["clear", "--all", "--cache-dir", str(cache)]) == 0 and not old.exists()


def test_without_short_names_a_relative_path_serves(monkeypatch, tmp_path):
    (tmp_path / ODD).mkdir()
    monkeypatch.setattr(sessions, "short_path", str)
    with pytest.raises(OSError, match="not ASCII"):
        provider_path(tmp_path / ODD / "entry", AMDGPU_EP)
    monkeypatch.chdir(tmp_path / ODD)
    assert provider_path(tmp_path / ODD / "entry", AMDGPU_EP) == "entry"


def test_a_frozen_application_keeps_its_dll_folder_and_the_plugin_still_finds_its_own(standin, model, cache, tmp_path):
    shutil.copy(Path(sys.base_prefix, "python3.dll"), standin.library.with_name("sibling.dll"))
    code = (
        "import ctypes, sys; sys.path.insert(0, sys.argv[1]); import mxr_cache\n"
        "kernel32, folder = ctypes.windll.kernel32, ctypes.create_unicode_buffer(999)\n"
        "kernel32.SetDllDirectoryW(sys.prefix)\n"
        "mxr_cache.cached_session('model.onnx', 'cache', ep_library=sys.argv[2])\n"
        "kernel32.GetDllDirectoryW(999, folder)\n"
        "print(folder.value == sys.prefix, bool(kernel32.LoadLibraryW('sibling.dll')))"
    )
    assert finish(harness.spawn(standin, "-c", code, harness.ROOT, standin.library)).out.split() == ["True"] * 2


def test_no_folder_on_an_entrys_way_gets_permissions_of_its_own(model, cache, monkeypatch):
    """Wine has no access lists. On Windows, the mode 0o700 makes one for the owner alone, and any other inherits."""
    modes, mkdir = [], os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode=0o777: modes.append(mode) or mkdir(path, mode))
    mxr_cache.cached_session(model, cache, provider="cpu")
    assert set(modes) == {0o777}
