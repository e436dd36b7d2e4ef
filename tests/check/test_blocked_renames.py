"""On Windows a rename fails while a virus scanner has the file open."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from check.pretend import app, check
from support.harness import CPU

from mxr_cache.system import files


@pytest.fixture
def block(monkeypatch):
    """Call it with how often each rename is to fail. Nothing really waits."""

    def each(times):
        replace, tries = Path.replace, Counter()

        def blocked(old, new):
            tries[old] += 1
            if tries[old] <= times:
                raise PermissionError
            return replace(old, new)

        monkeypatch.setattr(Path, "replace", blocked)
        monkeypatch.setattr(files, "time", SimpleNamespace(sleep=pauses.append))
        return pauses

    pauses = []
    return each


def test_kept_files_and_stored_entries_outlast_it(block, model, cache):
    pauses = block(2)
    assert check(CPU, model, "--out-dir=out").code == 0 and Path("out/optimized_model/optimized.onnx").exists()
    assert [app(CPU, model, cache).outcomes for _ in range(2)] == [["miss"], ["hit"]] and pauses


def test_a_lasting_refusal_is_raised_after_a_few_seconds_and_loses_nothing(block, model):
    pauses = block(1000)
    with pytest.raises(PermissionError):
        files.rename(model, model.with_name("new.onnx"))
    assert 2 < sum(pauses) < 10 and model.exists()


def test_files_that_cannot_be_kept_are_a_note(block, model):
    block(1000)
    result = check(CPU, model, "--out-dir=out")
    assert result.code == 0 and "could not be kept" in result.json["notes"][0]
