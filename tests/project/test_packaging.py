"""The lists of requirements. `.ci/packaging` installs the wheel and the repository."""

import re
import shutil
import tomllib

from support.harness import CPU, ROOT, SCRIPT, finish, spawn

import mxr_cache

REQUIREMENTS = [
    line.partition("  #")[0] for line in (ROOT / "requirements.txt").read_text().splitlines() if line[0] != "#"
]


def test_the_inline_metadata_agrees_with_the_project():
    block = re.search(r"^# /// script\n(.*?)^# ///$", SCRIPT.read_text("utf-8"), re.DOTALL | re.MULTILINE)[1]
    inline = tomllib.loads(re.sub(r"(?m)^# ?", "", block))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert inline == {"dependencies": REQUIREMENTS, "requires-python": project["requires-python"]}


def test_the_readme_installs_every_other_requirement():
    listed = re.search(
        r"pip install (.*); python -m pip install --no-deps", (ROOT / "mxr_cache/docs/shipping.md").read_text("utf-8")
    )
    assert {re.match(r"\w+", line)[0] for line in REQUIREMENTS} == {
        *re.findall(r'(?:^| )"?(\w+)', listed[1]),
        "onnxruntime",
        "windowsml",
    }


def test_the_package_works_when_copied_alone_and_the_script_finds_it(model):
    shutil.copytree(ROOT / "mxr_cache", "mxr_cache")
    assert finish(spawn(CPU, "-m", "mxr_cache", "--model", model, *CPU.flags)).code == 0
    shutil.copy(SCRIPT, ".")
    assert finish(spawn(CPU, SCRIPT.name, "--version")).out.split() == ["mxr-cache-example", mxr_cache.__version__]
