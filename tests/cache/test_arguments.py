"""A mistake in the arguments is named, and costs nothing."""

import os
import sys

import pytest
from support import models
from support.harness import CPU
from support.models import expected

from mxr_cache import UserError, cached_session, main

any_bytes_in_names = pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": "nowhere.onnx"}, "cannot be read"),
        ({"model": 7}, "`model` must be a path"),
        ({"cache_dir": 7}, "`cache_dir` must be a path"),
        ({"options": {"cache_dir": "x"}}, "Leave out the option"),
        ({"options": ["fp16"]}, "`options` must be a dict"),
        ({"optimization": "most"}, "must be one of"),
        ({"provider": "cuda"}, "must be one of"),
        ({"dims": {"M": 1}}, "no dimension 'M' for `dims`"),
        ({"dims": {"N": "2"}}, r"`dims\['N'\]` cannot be '2'"),
        ({"dims": "N=2"}, "`dims` must be a dict"),
        ({"ep_library": "nowhere.dll", "provider": "auto"}, "does not exist. Check `ep_library`"),
        ({"device": "1"}, "`device` cannot be"),
        ({"device": 1}, "`device` counts from 0"),
        ({"timeout": 0}, "`timeout` cannot be 0"),
        ({"timeout": "60"}, "number of seconds"),
        ({"resident": 0}, "`resident` cannot be 0. Give a whole number, 1 or more"),
        ({"max_bytes": -1}, "`max_bytes` cannot be"),
        ({"max_bytes": 0.5}, "`max_bytes` cannot be"),
        ({"max_bytes": float("nan")}, "`max_bytes` cannot be"),
        ({"settings": {"graph_optimization_level": 0}}, "`settings` cannot hold"),
        ({"settings": {"intra_op_num_threads": "two"}}, "wrong type"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named_and_nothing_is_written(model, cache, keywords, message):
    with pytest.raises(UserError, match=message):
        cached_session(**{"model": model, "cache_dir": cache, "provider": "cpu"} | keywords)
    assert not cache.exists()


def test_max_bytes_may_be_a_whole_float(start, model):
    assert [start(CPU, model, max_bytes=2e9).outcomes for _ in range(2)] == [["miss"], ["hit"]]


def test_a_setting_among_the_options_gets_a_hint(start, model):
    assert start(CPU, model, options={"intra_op_num_threads": 2}).said("move it from `options` to `settings`")


def test_a_dimension_with_spaces_around_its_equals_sign_gets_a_hint(open_model, capsys):
    try:
        code = main(["--model", str(open_model), "--provider", "cpu", "--dim", "N", "=", "4"])
    except SystemExit as exit:
        code = exit.code
    assert code == 2 and "no spaces" in capsys.readouterr().err


@any_bytes_in_names
@pytest.mark.parametrize("odd", ["model", "model's folder", "cache"])
def test_a_path_that_is_not_utf8_works_or_is_named_as_the_cause(start, backend, tmp_path, odd):
    name = os.fsdecode(b"caf\xe9")
    model = models.dense(tmp_path / {"model": f"{name}.onnx", "model's folder": f"{name}/m.onnx"}.get(odd, "m.onnx"))
    try:
        assert start(backend, model, tmp_path / (name if odd == "cache" else "cache")).y == [expected(0)]
    except UserError as error:
        assert "is not UTF-8" in str(error) and "TypeError" not in str(error)
