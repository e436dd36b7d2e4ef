"""Runs the script, or an application that calls cached_session(), on a back end."""

import ctypes
import importlib
import io
import json
import os
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
SCRIPT = Path(os.environ.get("MXR_TEST_SCRIPT_FOLDER", ROOT), "mxr_cache_example.py")
RELEASES = ("b7300df", "4752fdf", "0f18921", "f159c42")
PRETENCES = {"STANDIN_FAULT", "STANDIN_MXR_VERSION", "STANDIN_ARCH", "STANDIN_GPUS", "STANDIN_FIRST_RUN"}
ODD = "Jörg Ünal 模型"  # a space, letters of code page 1252, and letters outside it


@dataclass(frozen=True)
class Backend:
    name: str
    library: Path | None = None
    provider: str = "auto"
    options: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)

    @property
    def flags(self):
        library = ["--ep-library", str(self.library)] if self.library else []
        return ["--provider", self.provider, *library, *(f"--option={k}={v}" for k, v in self.options.items())]

    @property
    def keywords(self):
        return {"provider": self.provider, "ep_library": self.library and str(self.library), "options": self.options}

    @property
    def is_real(self):
        return self.name == "amd" and "PYTHONPATH" not in self.env

    def require_switches(self):
        if self.is_real and not os.environ.get("MXR_TEST_EP_HAS_SWITCHES"):
            pytest.skip("needs a switch of the stand-in, such as a fault, which a real library lacks")

    def with_env(self, **env):
        if env.keys() & PRETENCES:
            self.require_switches()
        return replace(self, env=self.env | env)

    def events(self, kind):
        """How often the stand-in has compiled or loaded."""
        log = Path(self.env["STANDIN_LOG"])
        if not log.exists() and "PYTHONPATH" not in self.env:
            pytest.skip("the checks up to here passed, but a real GPU's compiles cannot be counted")
        return log.read_text().splitlines().count(kind) if log.exists() else 0


CPU = Backend("cpu", provider="cpu")
posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions, links or signals")


def standin(folder, stem="amdgpu-ep"):
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / (f"{stem}.dll" if os.name == "nt" else f"lib{stem}.so")
    library.write_text("AMD stand-in")
    env = {"PYTHONPATH": str(SUPPORT / "standin"), "STANDIN_LOG": str(folder / "events.log")}
    return Backend("amd", library, env=env)


def released(backend, commit=RELEASES[0], as_other_vendor=False):
    """The back end, for applications that import the script of a release in place of today's."""
    if commit == RELEASES[0] and "migraphx-backend" in Path(backend.library or "").name and not as_other_vendor:
        pytest.skip("the first release took migraphx-backend for another vendor's plugin")
    folder = Path(f"released {commit}").absolute()
    if "MXR_TEST_RELEASED" in os.environ:  # where there is no git
        folder = ROOT / os.environ["MXR_TEST_RELEASED"] / commit
    elif not folder.exists():
        command = ["git", "archive", "--format=zip", commit, "mxr_cache*"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip("needs a clone with its history")
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return backend.with_env(MXR_TEST_SCRIPT_FOLDER=folder)


def bring_here(backend, monkeypatch, children):
    """Have the back end in this process. Without `children` it passes for frozen, and so compiles here too."""
    forget_shared_models()
    for name, value in backend.env.items():
        monkeypatch.setenv(name, str(value))
    if "PYTHONPATH" in backend.env:
        if (folder := str(SUPPORT / "standin")) not in sys.path:
            monkeypatch.setattr(sys, "path", [folder, *sys.path])
        importlib.import_module("amd_standin").install(monkeypatch.setattr)
    monkeypatch.setattr(sys, "frozen", not children, raising=False)


def forget_shared_models():
    """So that the next session is like the first of a new start. The earlier ones go on."""
    from mxr_cache.session.sharing import shared_models
    from mxr_cache.store.usage import save_all

    save_all()
    shared_models.cache_clear()


def environment(extra):
    return {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **{key: str(value) for key, value in extra.items()}}


def obey_permissions():
    """A preexec_fn: root may write anywhere, unless it gives up CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH."""
    if os.geteuid() == 0:
        for capability in (1, 2):
            ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)  # PR_CAPBSET_DROP


def spawn(backend, *arguments, **popen):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment(backend.env), **(streams | popen))


@dataclass(frozen=True)
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        assert self.out, self.err
        return json.loads(self.out, parse_constant=refuse)

    @property
    def rows(self):
        return {row["mode"]: row for row in self.json["modes"]}

    @property
    def row(self):
        (row,) = self.json["modes"]
        return row

    @property
    def statuses(self):
        return {mode: row["status"] for mode, row in self.rows.items()}


def finish(process):
    try:
        out, err = process.communicate(timeout=3600)  # a real GPU compiles slowly
    finally:
        process.kill()
    return Result(process.returncode, out.decode(errors="replace"), err.decode(errors="replace"))


def start_script(backend, model, *flags, **popen):
    return spawn(backend, SCRIPT, "--model", model, *backend.flags, *flags, **popen)


def text(backend, model, *flags, **popen):
    result = finish(start_script(backend, model, *flags, **popen))
    assert "Traceback" not in result.err
    return result


def check(backend, model, *flags, **popen):
    return text(backend, model, "--json", *flags, **popen)


def start_app(backend, model, cache, popen=None, scenario="once", **keywords):
    request = {"model": str(model), "cache_dir": str(cache), **backend.keywords, **keywords}
    return spawn(backend, SUPPORT / "application.py", scenario, json.dumps(request), **(popen or {}))


def app(backend, model, cache, popen=None, scenario="once", **keywords):
    """Runs a scenario of application.py in a new process, and returns what it saw."""
    return answer(start_app(backend, model, cache, popen, scenario, **keywords))


def answer(process):
    result = finish(process)
    assert result.code == 0, result.err
    return json.loads(result.out.splitlines()[-1])


def contents(folder):
    """But for the usage records, which any run may change."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.parent.name != ".mxr-usage")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def entries(cache):
    return sorted(path for path in cache.glob("mxr-*") if path.is_dir())


def programs(folder):
    return {path: facts for path, facts in contents(folder).items() if path.suffix == ".mxr"}


def make_read_only(folder):
    """Returns the keywords of a process that obeys that."""
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)
    return {"preexec_fn": obey_permissions}


def wait_for(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


def said(seen, words):
    """An application's log lines that hold these words."""
    return [line for line in seen["log"] if words in line]


def lingering(backend, model, cache, **keywords):
    """An application that holds its session until answer() asks for more."""
    process = start_app(backend, model, cache, {"stdin": subprocess.PIPE}, "linger", **keywords)
    assert any(line.strip() == b"ready" for line in process.stdout)
    return process


def flip_a_weight(program, weights):
    """Damage that no provider notices: the sign of every weight."""
    data, stat = program.read_bytes(), program.stat()
    assert weights.tobytes() in data
    program.write_bytes(data.replace(weights.tobytes(), (-weights).tobytes()))
    os.utime(program, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def scramble(file):
    """Flip the sign of many floats in the middle of a file, whatever their alignment, and keep its size and date."""
    data, stat = bytearray(file.read_bytes()), file.stat()
    for place in range(len(data) // 2, len(data) // 2 + 64):
        data[place] ^= 0x80
    file.write_bytes(data)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def size_of(folder):
    return sum(len(data) for data, _ in contents(folder).values())
