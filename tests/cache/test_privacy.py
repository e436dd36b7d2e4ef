"""Nobody can read an entry who could not read the model."""

import os
import tempfile
from pathlib import Path

import pytest
from caller import temporary_folders
from support import models
from support.harness import CPU, entries, posix

pytestmark = posix
SYSTEM_FOLDER = Path(tempfile.gettempdir()).resolve()


@pytest.fixture
def public():
    """A folder that everyone may enter, as they may not enter pytest's."""
    if not all(folder.stat().st_mode & 0o001 for folder in (SYSTEM_FOLDER, *SYSTEM_FOLDER.parents)):
        pytest.skip("needs a temporary folder that everyone may enter")
    earlier = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir=SYSTEM_FOLDER) as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(earlier)


def rights_of_others(cache):
    """The bits for the group and for others, of any entry or anything in one."""
    return {path.stat().st_mode & 0o044 for entry in entries(cache) for path in (entry, *entry.rglob("*"))}


@pytest.mark.parametrize(
    ("guarded", "mode", "rights"),
    [
        ("model.onnx", 0o644, 0o044),
        ("model.onnx", 0o600, 0),
        ("model.onnx", 0o640, 0o040),
        ("weights.bin", 0o600, 0),
        (".", 0o700, 0),
        ("..", 0o700, 0),
    ],
    ids=lambda value: oct(value) if isinstance(value, int) else value,
)
def test_programs_and_copies_are_as_private_as_the_model(start, backend, public, cache, guarded, mode, rights):
    batch = 1 if backend.name == "qnn" else "N"
    model = models.dense(public / "outer" / "inner" / "model.onnx", batch=batch, external=True)
    (model.parent / guarded).chmod(mode)
    start(backend, model)
    assert rights_of_others(cache) == {rights}


def test_a_link_in_a_public_folder_does_not_make_a_model_public(start, public, cache):
    hidden = models.dense(public / "hidden" / "model.onnx")
    hidden.parent.chmod(0o700)
    (public / "link.onnx").symlink_to(hidden)
    start(CPU, public / "link.onnx")
    assert rights_of_others(cache) == {0}


@pytest.mark.parametrize("name", ["cpu", "amd"])
def test_entries_are_made_private_once_their_model_is(start, amd, public, cache, name):
    model = models.dense(public / "model.onnx", batch="N")
    for mode, rights, batches, outcome in ((0o644, 0o044, [1, 2], "miss"), (0o600, 0, [1], "hit")):
        model.chmod(mode)
        assert set(start(CPU if name == "cpu" else amd, model, batches=batches).outcomes) == {outcome}
        assert rights_of_others(cache) == {rights}


def test_the_folders_of_a_build_and_of_a_load_are_private(start, meddle, amd, model, tmp_path):
    modes = []
    for number in range(4):
        meddle(after=lambda: modes.extend(path.stat().st_mode for path in temporary_folders(tmp_path)), number=number)
    start(amd, model)
    assert len(modes) >= 4 and not any(mode & 0o077 for mode in modes)
