"""With no cache_dir: MXR_CACHE_DIR, or else a folder in the user's cache, with a bound on its size."""

import os
from pathlib import Path

import platformdirs
import pytest
from applications.helpers import command, listed, programs
from support import harness, models

from mxr_cache import UserError, cached_session
from mxr_cache.building.request import check_request


@pytest.fixture
def users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("MXR_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda: tmp_path / "home" / ".cache")
    return tmp_path / "home" / ".cache" / "mxr-cache"


@pytest.mark.parametrize("variable", [None, ""])
def test_the_default_is_in_the_users_cache(standin, here, model, users_cache, monkeypatch, capsys, variable):
    if variable is not None:
        monkeypatch.setenv("MXR_CACHE_DIR", variable)
    cached_session(model, **here(standin))
    assert len(programs(users_cache)) == len(command(capsys, "list", "--json").json["entries"]) == 1


@pytest.mark.parametrize("spelling", ["my cache", '"my cache" '])
def test_the_variable_wins_over_that_and_the_argument_over_both(
    standin, here, model, users_cache, monkeypatch, spelling
):
    monkeypatch.setenv("MXR_CACHE_DIR", spelling)
    cached_session(model, "named", **here(standin))
    assert not Path("my cache").exists()
    cached_session(model, **here(standin))
    assert programs("named") and programs("my cache") and not users_cache.exists()


def test_only_the_default_folder_has_a_bound_of_10_gb(model, cache):
    assert check_request(model).max_bytes == 10 * 10**9
    assert (check_request(model, cache).max_bytes, check_request(model, max_bytes=5).max_bytes) == (None, 5)


@pytest.mark.parametrize("by_command", [False, True])
def test_the_bound_removes_the_least_recently_used(
    standin, here, users_cache, tmp_path, monkeypatch, capsys, by_command
):
    keywords, paths = here(standin), [models.dense(tmp_path / f"{seed}.onnx", seed) for seed in range(3)]
    cached_session(paths[0], **keywords)
    room_for_two = listed(capsys, users_cache)[0]["bytes"] * 2 + 2000
    for module in ("building.request", "cli.commands"):
        monkeypatch.setattr(f"mxr_cache.{module}.DEFAULT_MAX_BYTES", room_for_two)
    for path in (paths[1], paths[0], paths[2]):
        command(capsys, "warm", "--model", path, *standin.flags) if by_command else cached_session(path, **keywords)
    assert {entry["model"] for entry in listed(capsys, users_cache)} == {str(paths[0]), str(paths[2])}


@harness.posix
def test_a_default_folder_of_another_user_is_refused(model, users_cache, monkeypatch):
    users_cache.mkdir(parents=True)
    monkeypatch.setattr(os, "geteuid", lambda: users_cache.stat().st_uid + 1)
    with pytest.raises(UserError, match=r"another user.*MXR_CACHE_DIR"):
        cached_session(model, provider="cpu")
