"""Finding a plugin's library, and registering it."""

import ctypes
import importlib.util
import inspect
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import onnxruntime as ort

from mxr_cache.provider.advice import change_runtime, try_directml
from mxr_cache.provider.environment import process_lock, variables_set
from mxr_cache.provider.machine import NO_RADEON, WHEELS, may_have_radeon
from mxr_cache.provider.modes import Device
from mxr_cache.provider.setup import AMDGPU_EP, MIGRAPHX_EP, OTHER_PLUGIN, DeviceRequest, Provider
from mxr_cache.system.errors import FLAGS, ArgumentNames, Symptom, UserError, symptoms
from mxr_cache.system.process import NO_WINDOW, keep_until_exit

AMD_LIBRARIES = {"amdgpu-ep": AMDGPU_EP, "migraphx-ep": MIGRAPHX_EP, "migraphx-backend": MIGRAPHX_EP}
PACKAGE_FAMILIES = (
    "MicrosoftCorporationII.WinML.AMD.GPU.EP.1.8_8wekyb3d8bbwe",
    "MicrosoftCorporationII.WinML.AMD.GPU.EP.2.0_8wekyb3d8bbwe",
    "Microsoft.WinML.AMD.GPU.EP.2_8wekyb3d8bbwe",
    "Microsoft.WinML.AMD.GPU.EP.Framework.2_8wekyb3d8bbwe",
)
AMD_WHEELS = dict(zip(WHEELS, (AMDGPU_EP, MIGRAPHX_EP), strict=True))
HALF_REGISTERED: dict[Path, str] = {}  # onnxruntime refused these libraries, and why, but goes on listing their GPUs
REGISTERED_BY_US: set[Path] = set()


def runtime_is_before(*version: int) -> bool:
    return tuple(map(int, ort.__version__.split(".")[:2])) < version


def find_packages() -> list[Path]:
    """AMD's Windows ML packages, newest first. Their folder cannot be listed, so ask Windows."""
    found: dict[tuple[int, ...], Path] = {}
    if sys.platform == "win32" and hasattr(ctypes.windll.kernel32, "GetPackagePathByFullName"):
        kernel32, text = ctypes.windll.kernel32, ctypes.create_unicode_buffer(32768)
        for family in PACKAGE_FAMILIES:
            names, count = (ctypes.c_wchar_p * 64)(), ctypes.pointer(ctypes.c_uint32(64))
            room = ctypes.pointer(ctypes.c_uint32(len(text)))
            kernel32.GetPackagesByPackageFamily(family, count, names, room, text)
            for name in filter(None, list(names)):  # <name>_1.8.65.0_x64__<publisher>
                room[0] = len(text)
                if kernel32.GetPackagePathByFullName(name, room, text) == 0:
                    found[tuple(map(int, name.split("_")[1].split(".")))] = Path(text.value)
    return [found[version] for version in sorted(found, reverse=True)]


def find_libraries(folder: Path) -> list[Path]:
    """AMD's libraries in a folder or a package, the preferred one first."""
    names = [name for stem in AMD_LIBRARIES for name in (f"{stem}.dll", f"lib{stem}.so")]
    files = [place / name for name in names for place in (folder, folder / "ExecutionProvider")]
    return [file for file in files if file.is_file()]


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


def plugin_at(path: Path, argument_names: ArgumentNames = FLAGS) -> Provider:
    """The plugin in a library file, or AMD's in a folder."""
    if path.is_dir():
        libraries = find_libraries(path)
        if not libraries:
            raise UserError(
                f"{path} holds neither amdgpu-ep nor migraphx-ep. Give {argument_names.ep_library} the library file."
            )
        return plugin_at(libraries[0])
    if not path.is_file():
        raise UserError(f"The plugin library {path} does not exist. Check {argument_names.ep_library}.")
    stem = path.name.lower().removeprefix("lib").removeprefix("onnxruntime_providers_").partition(".")[0]
    for name, traits in AMD_LIBRARIES.items():
        if stem.startswith(name):
            return Provider(traits, path)
    # Some plugins load their own context models only when they are registered under their usual name.
    return Provider(replace(OTHER_PLUGIN, ep_name=f"{stem.upper()}ExecutionProvider"), path)


def listed_devices() -> list[Device]:
    """As they are. After enable(), the application's own call first registers the plugin."""
    return list(inspect.unwrap(ort.get_ep_devices)())


def registered_libraries() -> list[Path]:
    paths = (entry.ep_metadata.get("library_path") for entry in listed_devices())
    return list(dict.fromkeys(Path(path).absolute() for path in paths if path))


def registered_by_application() -> list[Provider]:
    with process_lock():
        theirs = [path for path in registered_libraries() if path not in REGISTERED_BY_US and path.is_file()]
    return [plugin for plugin in map(plugin_at, theirs) if plugin.traits.name == "amdgpu"]


def find_plugins(wanted: DeviceRequest) -> tuple[list[Provider], list[str]]:
    """The plugins to try, in order, and why there are no more."""
    argument_names = wanted.argument_names
    if runtime_is_before(1, 24):
        raise UserError(f"onnxruntime {ort.__version__} is too old. For 1.24 or newer, {change_runtime('>=1.24')}.")
    if wanted.library:
        plugin = plugin_at(wanted.library, argument_names)
        if wanted.provider not in ("auto", plugin.traits.name):
            cure = f"Drop {argument_names.provider} or {argument_names.ep_library}"
            raise UserError(f"{plugin.library} is not the provider '{wanted.provider}'. {cure}.")
        return [plugin], []
    if wanted.provider not in ("auto", "amdgpu"):
        return [], []
    if theirs := registered_by_application():
        return theirs, []
    if not may_have_radeon():
        return [], [NO_RADEON]
    packages: list[Path] = []
    absent = f"none is installed, and {argument_names.ep_library} names none"
    if sys.platform == "win32":
        absent = (
            f"no Windows ML AMD GPU package is installed (--install-ep installs it). {try_directml(argument_names)}"
        )
        try:
            packages = find_packages() or ask_powershell()
        except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError, AttributeError) as error:
            absent = f"PowerShell did not list the packages ({type(error).__name__}); use {argument_names.ep_library}"
    plugins = [Provider(AMDGPU_EP, package) for package in packages]
    plugins += [Provider(traits, wheel=name) for name, traits in AMD_WHEELS.items() if importlib.util.find_spec(name)]
    return plugins, [] if plugins else [absent]


def libraries_of(plugin: Provider, argument_names: ArgumentNames) -> list[Provider]:
    """amdgpu-ep only chooses a back end. Where it fails, its MIGraphX back end often works by itself."""
    if not plugin.library:  # only a child may import the wheel, so its back end may turn out to be absent
        return [plugin, replace(plugin, traits=MIGRAPHX_EP)] if plugin.traits == AMDGPU_EP else [plugin]
    first = plugin_at(plugin.library, argument_names)
    assert first.library
    if first.traits == AMDGPU_EP and (backend := backend_beside(first.library)):
        return [first, replace(first, traits=MIGRAPHX_EP, library=backend)]
    return [first]


def backend_beside(umbrella: Path) -> Path | None:
    backend = umbrella.with_name(umbrella.name.lower().replace("amdgpu-ep", "migraphx-backend"))
    return backend if "migraphx-backend" in backend.name and os.path.isfile(backend) else None


def library_of(plugin: Provider) -> Path | None:
    if not plugin.wheel:
        return plugin.library
    with suppress(ImportError):
        importlib.import_module("migraphx")  # loads the ROCm libraries that the Linux wheels need
    module = importlib.import_module(plugin.wheel)
    if not hasattr(module, "get_library_path"):  # PyPI's projects of these names are empty placeholders
        return None
    library = Path(module.get_library_path()).absolute()
    return library if plugin.traits == AMD_WHEELS[plugin.wheel] else backend_beside(library)


@contextmanager
def dll_folder_kept(plugin_folder: Path) -> Iterator[None]:
    """A process has one DLL folder, and AMD's plugin takes it. A frozen application's later imports need it back."""
    earlier = ctypes.create_unicode_buffer(32768)
    if sys.platform == "win32":
        ctypes.windll.kernel32.GetDllDirectoryW(len(earlier), earlier)
    try:
        yield
    finally:
        if sys.platform == "win32" and earlier.value:
            ctypes.windll.kernel32.SetDllDirectoryW(earlier)
            os.add_dll_directory(str(plugin_folder))  # between them, these two serve each way to load a DLL by name
            os.putenv("PATH", f"{plugin_folder}{os.pathsep}{os.environ.get('PATH', '')}")


def register(library: Path, name: str) -> list[Device]:
    """Load the plugin, once in a process. Returns an entry for each adapter that it lists."""

    def is_ours(entry: Device) -> bool:
        source = entry.ep_metadata.get("library_path")
        return bool(source) and Path(source).resolve() == library.resolve()

    if not any(map(is_ours, listed_devices())):
        with dll_folder_kept(library.absolute().parent):
            ort.register_execution_provider_library(name, str(library.absolute()))
    return list(filter(is_ours, listed_devices()))


def load_plugin(plugin: Provider) -> list[Device]:
    """register(), with a way round each known refusal."""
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
            name_is_taken = any(entry.ep_name == name for entry in listed_devices())
            if Symptom.NAME_TAKEN in symptoms(error) and not name_is_taken:
                return []  # a library that adds no device stays registered all the same
            if Symptom.DENIED not in symptoms(error):  # Windows denies a package to a process with no claim on it
                raise
        with suppress(UserError, ImportError, OSError, RuntimeError):  # the denial says more than the catalog's error
            ready_package(download=False)
        return register(library, name)
