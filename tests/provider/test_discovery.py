"""Finding the provider. The Windows ML package itself is in test_windows.py."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from check.pretend import app, check
from hypothesis import given, settings
from hypothesis import strategies as st
from support import harness
from support.harness import ODD
from support.models import expected
from support.packages import FAMILIES, FOLDERS, as_powershell_prints

from mxr_cache import UserError
from mxr_cache.provider import discovery, search
from mxr_cache.provider.discovery import ask_powershell, find_plugins, plugin_at, ready_package
from mxr_cache.provider.gpus import list_gpus
from mxr_cache.provider.search import Search
from mxr_cache.provider.setup import AMDGPU_EP, CPU, MIGRAPHX_EP, DeviceRequest, Provider


@pytest.fixture
def powershell(monkeypatch):
    """Pretend to be on Windows, where PowerShell gives this answer."""

    def answers(stdout):
        for module in (discovery, search):
            monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
        monkeypatch.setattr(discovery, "AMD_WHEELS", {})
        monkeypatch.setattr(discovery, "find_packages", list)
        monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=stdout))

    return answers


@pytest.mark.parametrize("versions", [[], ["1.8.65.0"], ["2.0.3.0", "1.8.65.0", "1.8.9.0"]])
def test_none_one_or_several_packages(powershell, versions):
    powershell(as_powershell_prints({version: FOLDERS[version] for version in FOLDERS if version in versions}))
    assert ask_powershell() == [Path(FOLDERS[version]) for version in versions]


@pytest.mark.parametrize("garbage", [b"Get-AppxPackage : denied", b"\xff\xfe{\0", b"[1]", b'{"Version": 5}', b"null"])
def test_garbage_is_named_as_the_reason(powershell, garbage):
    powershell(garbage)
    assert "PowerShell did not list the packages" in find_plugins(DeviceRequest())[1][0]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(*[st.integers(0, 200)] * 4), unique=True))
def test_packages_come_newest_first(versions):
    names = {version: ".".join(map(str, version)) for version in versions}
    answer = SimpleNamespace(stdout=as_powershell_prints({name: f"at {name}" for name in names.values()}))
    with mock.patch.object(subprocess, "run", return_value=answer):
        assert ask_powershell() == [Path(f"at {names[v]}") for v in sorted(versions, reverse=True)]


def test_with_no_package_auto_takes_the_cpu_and_names_directml(powershell):
    powershell(b"")
    found = Search(DeviceRequest()).choose(list_gpus, print)
    assert found.traits == CPU and "--provider directml" in found.fallback_reason
    with pytest.raises(UserError, match="pass --provider amdgpu"):
        Search(DeviceRequest("migraphx")).choose(list_gpus, print)


def test_the_next_package_is_tried_and_a_broken_one_is_never_passed_for_the_cpu(powershell, tmp_path):
    new, old = tmp_path / "new" / "ExecutionProvider", tmp_path / ODD / "ExecutionProvider"
    broken, working = harness.standin(new).library, harness.standin(old, "migraphx-ep").library

    def lister(provider):
        if provider.library == broken:
            raise UserError("it crashed")
        return [replace(provider, device="a GPU")]

    powershell(as_powershell_prints({"1.8.57.0": old.parent, "1.8.100.0": new.parent}))
    found = Search(DeviceRequest()).choose(lister, print)
    assert (found.library, found.traits) == (working, MIGRAPHX_EP) and str(broken) in found.passed_over[0]
    powershell(as_powershell_prints({"1.8.100.0": new.parent}))
    with pytest.raises(UserError, match=r"installed but cannot be used.*it crashed.*Update onnxruntime"):
        Search(DeviceRequest()).choose(lister, print)
    with pytest.raises(UserError, match=r"lists no device.*driver"):
        Search(DeviceRequest()).choose(lambda _: [], print)


@pytest.mark.skipif(not shutil.which("pwsh"), reason="PowerShell 7 is not on the PATH")
def test_the_query_in_a_real_powershell(monkeypatch):
    """Only Get-AppxPackage is ours."""
    installed = {f"{name}_": (version, ODD + version) for version, name in FAMILIES.items()}
    installed["WindowsWorkload.EP.AMD.VitisAI.Framework.1.8"] = ("9.0.0.0", "NPU")
    table = ",".join(
        f"[pscustomobject]@{{Name='{n}';Version='{v}';InstallLocation='{f}'}}" for n, (v, f) in installed.items()
    )
    cmdlet, run = f"function Get-AppxPackage($Name) {{ @({table}) | Where-Object Name -like $Name }}; ", subprocess.run
    monkeypatch.setenv("POWERSHELL_TELEMETRY_OPTOUT", "1")
    monkeypatch.setattr(subprocess, "run", lambda words, **how: run(["pwsh", *words[1:-1], cmdlet + words[-1]], **how))
    assert ask_powershell() == [Path(ODD + version) for version in ("2.0.3.0", "1.8.65.0", "1.8.9.0")]


@pytest.fixture
def wheel(standin, tmp_path):
    """A back end on which Python finds a module named like AMD's wheel."""
    if find_plugins(DeviceRequest())[0]:
        pytest.skip("this machine has AMD's plugin")

    def install(source):
        (tmp_path / "onnxruntime_ep_amdgpu.py").write_text(source, "utf-8")
        path = os.pathsep.join([standin.env["PYTHONPATH"], str(tmp_path)])
        return replace(standin, library=None).with_env(PYTHONPATH=path)

    return install


def test_amds_wheel_comes_before_the_built_in_provider(wheel, standin, model):
    backend = wheel(f"print('hello')\ndef get_library_path(): return {str(standin.library)!r}")
    result = check(backend.with_env(STANDIN_BUILT_IN="MIGraphXExecutionProvider"), model, "--mode", "safe")
    assert (result.code, result.json["provider"]["library"]) == (0, str(standin.library))


@pytest.mark.parametrize(("gpus", "library"), [("0", "amdgpu-ep"), ("0,1", "migraphx-backend")])
def test_the_back_end_in_a_wheel_serves_where_the_umbrella_is_refused(wheel, standin, model, cache, gpus, library):
    harness.standin(standin.library.parent, "migraphx-backend")
    backend = wheel(f"def get_library_path(): return {str(standin.library)!r}")
    backend = backend.with_env(STANDIN_GPUS=gpus, STANDIN_ONNXRUNTIME="1.32.0")
    result = check(backend, model)
    assert result.code == 0 and library in Path(result.json["provider"]["library"]).name
    cold, warm = (app(backend, model, cache) for _ in range(2))
    assert (cold.y, warm.y, warm.outcomes, warm.children) == (expected(0), expected(0), ["hit"], 0)


def test_a_wheel_without_a_gpu_or_a_placeholder_ends_on_the_cpu_with_the_reason(wheel, standin, model):
    no_gpu = wheel(f"def get_library_path(): return {str(standin.library)!r}").with_env(STANDIN_GPUS="")
    assert "lists no AMD GPU" in check(no_gpu, model).json["provider"]["fallback_reason"]
    assert check(no_gpu, model, "--provider", "amdgpu").code == 2
    assert check(wheel(""), model).json["provider"]["name"] == "cpu"


@pytest.mark.parametrize("source", ["def get_library_path(): return __file__", "raise ImportError('libamdhip64')"])
def test_a_wheel_that_will_not_load_is_an_error(wheel, model, source):
    result = check(wheel(source), model)
    assert result.code == 2 and "installed but cannot be used" in result.err
    assert result.json["error"].count("onnxruntime_ep_amdgpu: ") == 1


def test_ep_library_takes_a_folder_and_prefers_the_umbrella(tmp_path):
    direct = harness.standin(tmp_path / "ExecutionProvider", "migraphx-ep").library
    assert plugin_at(tmp_path).library == direct
    umbrella = harness.standin(direct.parent).library
    assert plugin_at(direct.parent) == Provider(AMDGPU_EP, umbrella)


@pytest.mark.parametrize("name", ["AMDGPUExecutionProvider", "MIGraphXExecutionProvider", None])
@pytest.mark.parametrize(("download", "state", "readies"), [(True, 2, True), (False, 1, True), (False, 2, False)])
def test_the_catalog_readies_amds_provider_alone_and_downloads_only_if_asked(
    monkeypatch, name, download, state, readies
):
    readied = []
    offered = [
        SimpleNamespace(name=n, ready_state=state, ensure_ready=lambda n=n: readied.append(n))
        for n in ("QNN", name)
        if n
    ]
    catalog = SimpleNamespace(find_all_providers=lambda: offered)
    windowsml = SimpleNamespace(EpCatalog=lambda: catalog, EpReadyState=SimpleNamespace(NotPresent=2))
    monkeypatch.setitem(sys.modules, "windowsml", windowsml)
    if name:
        ready_package(download)
    else:
        with pytest.raises(UserError, match=r"offers no AMD GPU provider.*780M.*DirectML"):
            ready_package(download)
    assert readied == ([name] if name and readies else [])
