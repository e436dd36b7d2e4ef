"""A PyInstaller build compiles in a child, through the hook that the installed package offers."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from applications.helpers import programs
from support import harness

APPLICATION = """
import sys
import numpy as np
from mxr_cache import UserError, cached_session

print("started")
try:
    model = sys._MEIPASS + "/model.onnx"
    session = cached_session(model, "cache", ep_library=sys.argv[1], wait=sys.argv[2] == "wait")
    session.wait(0 if sys.argv[2] == "briefly" else None)
    session.run(None, {"x": np.ones((1, 32), np.float32)})
    print(session.get_providers()[0])
except UserError as error:
    print("UserError:", error)
"""
UNUSED = ("sympy", "pytest", "setuptools", "hypothesis", "requests", "psutil", "PIL", "yaml", "onnx.reference")


@pytest.mark.slow
def test_a_one_file_application_survives_a_crash_of_the_compiler_and_its_builder_outlives_it(
    standin, model, cache, tmp_path
):
    pytest.importorskip("PyInstaller")
    if not any(
        point.module.startswith("mxr_cache") for point in importlib.metadata.entry_points(group="pyinstaller40")
    ):
        pytest.skip("PyInstaller finds the hook only in an installed package")
    Path("app.py").write_text(APPLICATION)
    folder = harness.SUPPORT / "standin"
    with_standin = ["--paths", folder, "--runtime-hook", folder / "sitecustomize.py"]
    with_standin += ["--add-data", f"{Path(onnx.__file__).with_name('onnx_ml_pb2.py')}:onnx"]
    freeze = [sys.executable, "-m", "PyInstaller", "--paths", harness.ROOT, *with_standin, "app.py"]
    freeze += ["--onefile", "--add-data", "model.onnx:."]
    freeze += [f"--exclude-module={name}" for name in UNUSED]
    built = subprocess.run(freeze, env=harness.environment({"PYINSTALLER_CONFIG_DIR": tmp_path}), capture_output=True)
    assert built.returncode == 0, built.stderr.decode()

    (tmp_path / "unpacked").mkdir()

    def start(how, **variables):
        environment = harness.environment(standin.env | {"TMPDIR": tmp_path / "unpacked"} | variables)
        done = subprocess.run(["dist/app", standin.library, how], env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        started, outcome = done.stdout.splitlines()
        assert started == "started"
        return outcome

    crash = start("wait", STANDIN_FAULT="crash:compile")
    assert crash.startswith("UserError:") and "cannot be compiled" in crash and "last words" in crash
    assert "started" not in crash  # the child ran none of the application's code
    assert start("briefly", STANDIN_FAULT="gate:compile") == "CPUExecutionProvider"  # and then its folder is gone
    assert harness.wait_for(Path("compiling").exists)
    Path("go").touch()
    assert harness.wait_for(lambda: programs(cache) and not os.listdir("unpacked"))
    assert start("briefly") == "AMDGPUExecutionProvider" and standin.events("compile") == 2
