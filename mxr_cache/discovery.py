"""Finding a plugin's library, and registering it."""

import importlib.util
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnxruntime as ort

from mxr_cache.advice import change_runtime, try_directml
from mxr_cache.children import NO_WINDOW, keep_until_exit
from mxr_cache.environment import process_lock, variables_set
from mxr_cache.errors import FLAGS, Symptom, UserError, Words, symptoms
from mxr_cache.providers import AMDGPU_EP, MIGRAPHX_EP, OTHER_PLUGIN, Provider, Wish
from mxr_cache_example import LIBRARIES, Device, backend_of, find_libraries, find_packages, register

AMD_LIBRARIES = dict(zip(LIBRARIES, (AMDGPU_EP, MIGRAPHX_EP, MIGRAPHX_EP), strict=True))
AMD_WHEELS = {"onnxruntime_ep_amdgpu": AMDGPU_EP, "onnxruntime_ep_migraphx": MIGRAPHX_EP}
HALF_REGISTERED: dict[Path, str] = {}  # onnxruntime refused these libraries, and why, but goes on listing their GPUs
REGISTERED_BY_US: set[Path] = set()


def runtime_is_before(*version: int) -> bool:
    return tuple(map(int, ort.__version__.split(".")[:2])) < version


def ask_powershell() -> list[Path]:
    """AMD's packages of any family, newest first. It takes half a second or more."""
    shell = os.path.expandvars(r"%SystemRoot%\System32\WindowsPowerShell\v1.0\powershell.exe")
    query = (
        "[Console]::OutputEncoding = [Text.Encoding]::UTF8; "
        "Get-AppxPackage -Name '*WinML.AMD.GPU.EP*' | Select-Object Version, InstallLocation | ConvertTo-Json"
    )
    answer = subprocess.run(
        [shell, "-NoProfile", "-NonInteractive", "-Command", query],
        env={k: v for k, v in os.environ.items() if k.upper() != "PSMODULEPATH"},  # PowerShell 7's would break it
        creationflags=NO_WINDOW,  # so that the user's console keeps its encoding
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=120,
        check=True,
    )
    found = json.loads(answer.stdout.decode("utf-8-sig", "replace").strip() or "[]")
    packages = found if isinstance(found, list) else [found]  # PowerShell unwraps a list of one
    packages.sort(key=lambda package: [int(part) for part in package["Version"].split(".")], reverse=True)
    return [Path(package["InstallLocation"]) for package in packages if package["InstallLocation"]]


def ready_package(download: bool) -> None:
    """Have Windows ML's catalog make this process depend on AMD's package, which lets it load the libraries."""
    import windowsml

    catalog = windowsml.EpCatalog()
    keep_until_exit(catalog)  # closing it has crashed processes
    offered = {provider.name: provider for provider in catalog.find_all_providers()}
    amd = offered.get(AMDGPU_EP.ep_name) or offered.get(MIGRAPHX_EP.ep_name)
    if amd is None:
        why = "its catalog offers no AMD GPU provider here; it leaves out some GPUs, such as the 780M"
        raise UserError(f"{why}. {try_directml(FLAGS)}")
    if download or amd.ready_state != windowsml.EpReadyState.NotPresent:  # an absent one would be downloaded
        amd.ensure_ready()


def plugin_at(path: Path, words: Words = FLAGS) -> Provider:
    """The plugin in a library file, or AMD's in a folder."""
    if path.is_dir():
        libraries = find_libraries(path)
        if not libraries:
            raise UserError(
                f"{path} holds neither amdgpu-ep nor migraphx-ep. Give {words.ep_library} the library file."
            )
        return plugin_at(libraries[0])
    if not path.is_file():
        raise UserError(f"The plugin library {path} does not exist. Check {words.ep_library}.")
    stem = path.name.lower().removeprefix("lib").removeprefix("onnxruntime_providers_").partition(".")[0]
    for name, traits in AMD_LIBRARIES.items():
        if stem.startswith(name):
            return Provider(traits, path)
    # Some plugins load their own context models only when they are registered under their usual name.
    return Provider(replace(OTHER_PLUGIN, ep_name=f"{stem.upper()}ExecutionProvider"), path)


def registered_libraries() -> list[Path]:
    paths = (entry.ep_metadata.get("library_path") for entry in ort.get_ep_devices())
    return list(dict.fromkeys(Path(path).absolute() for path in paths if path))


def registered_by_application() -> list[Provider]:
    with process_lock():
        theirs = [path for path in registered_libraries() if path not in REGISTERED_BY_US and path.is_file()]
    return [plugin for plugin in map(plugin_at, theirs) if plugin.traits.name == "amdgpu"]


def find_plugins(wish: Wish) -> tuple[list[Provider], list[str]]:
    """The plugins to try, in order, and why there are no more."""
    words = wish.words
    if runtime_is_before(1, 24):
        raise UserError(f"onnxruntime {ort.__version__} is too old. For 1.24 or newer, {change_runtime('>=1.24')}.")
    if wish.library:
        plugin = plugin_at(wish.library, words)
        if wish.provider not in ("auto", plugin.traits.name):
            cure = f"Drop {words.provider} or {words.ep_library}"
            raise UserError(f"{plugin.library} is not the provider '{wish.provider}'. {cure}.")
        return [plugin], []
    if wish.provider not in ("auto", "amdgpu"):
        return [], []
    if theirs := registered_by_application():
        return theirs, []
    packages: list[Path] = []
    absent = "AMD's plugin wheel is not installed"
    if sys.platform == "win32":
        absent = f"no Windows ML AMD GPU package is installed (--install-ep installs it). {try_directml(words)}"
        try:
            packages = find_packages() or ask_powershell()
        except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError, AttributeError) as error:
            absent = f"PowerShell did not list the packages ({type(error).__name__}); use {words.ep_library}"
    plugins = [Provider(AMDGPU_EP, package) for package in packages]
    plugins += [Provider(traits, wheel=name) for name, traits in AMD_WHEELS.items() if importlib.util.find_spec(name)]
    return plugins, [] if plugins else [absent]


def libraries_of(plugin: Provider, words: Words) -> list[Provider]:
    """amdgpu-ep only chooses a back end. Where it fails, its MIGraphX back end often works by itself."""
    if plugin.wheel or not plugin.library:
        return [plugin]
    first = plugin_at(plugin.library, words)
    assert first.library
    backend = backend_of(first.library)
    if first.traits == AMDGPU_EP and os.path.isfile(backend):
        return [first, replace(first, traits=MIGRAPHX_EP, library=backend)]
    return [first]


def library_of(plugin: Provider) -> Path | None:
    if not plugin.wheel:
        return plugin.library
    with suppress(ImportError):
        importlib.import_module("migraphx")  # loads the ROCm libraries that the Linux wheels need
    module = importlib.import_module(plugin.wheel)
    # PyPI's projects of these names are empty placeholders.
    return Path(module.get_library_path()).absolute() if hasattr(module, "get_library_path") else None


def load_plugin(plugin: Provider) -> list[Device]:
    """The script's register(), for the machines on which that is not enough."""
    name, library = plugin.traits.ep_name, library_of(plugin)
    if not library:
        return []
    if "_1.8.60." in str(library) and runtime_is_before(1, 27):  # it would crash the process
        raise UserError(f"Package 1.8.60 needs onnxruntime 1.27, and this is {ort.__version__}")
    with variables_set(plugin.variables):  # HIP reads them once in a process, when the first library is registered
        if library not in registered_libraries():
            REGISTERED_BY_US.add(library)
        if library in HALF_REGISTERED:
            raise UserError(HALF_REGISTERED[library])
        try:
            return register(library, name)
        except Exception as error:
            if Symptom.UMBRELLA_REFUSED in symptoms(error):
                HALF_REGISTERED[library] = str(error)
            name_is_taken = any(entry.ep_name == name for entry in ort.get_ep_devices())
            if Symptom.NAME_TAKEN in symptoms(error) and not name_is_taken:
                return []  # a library that adds no device stays registered all the same
            if Symptom.DENIED not in symptoms(error):  # Windows denies a package to a process with no claim on it
                raise
        with suppress(Exception):  # the denial, if it stands, says more than the catalog's own error
            ready_package(download=False)
        return register(library, name)
