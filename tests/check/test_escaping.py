"""Names in a model are anybody's text, and must not steer a terminal."""

import io
import os
import sys

import pytest
from check.pretend import process, text
from support import models
from support.harness import CPU, ODD, posix
from support.models import FLOAT, node, tensor

import mxr_cache

CLEAR = "\x1b[2J"


@pytest.mark.parametrize("encoding", ["cp1252", "ascii", "utf-8"])
def test_the_report_reaches_any_console_escaped(tmp_path, encoding):
    model = models.unary(tmp_path / ODD / "model.onnx", "Relu", [CLEAR], name="模\x1b]0;x\x07\n\u202e\x9b")
    with process(dict(os.environ)) as patch:
        patch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), encoding))
        assert mxr_cache.main(["--model", str(model), *CPU.flags, f"--dim={CLEAR}=9"]) == 0
    assert rb"\x1b]0;x\x07\n\u202e\x9b [9]" in console.buffer.getvalue() and b"\x1b" not in console.buffer.getvalue()


def test_the_checkers_error_is_escaped(tmp_path):
    result = text(CPU, models.unary(tmp_path / "model.onnx", "Relu", [CLEAR]), "--dim=N=1")
    assert result.code == 2 and r"\x1b[2J" in result.err and "\x1b" not in result.err


def odd_operator(folder):
    return models.unary(folder / "model.onnx", f"Op{CLEAR}")


def odd_node(folder):
    nodes = [node("Relu", ["x", "x"], ["y"], name=CLEAR)]
    return models.save(folder / "model.onnx", nodes, [tensor("x", FLOAT, [1])], [tensor("y", FLOAT, [1])])


def odd_file(folder):
    return folder / f"{CLEAR}.onnx"


@pytest.mark.parametrize("make", [odd_operator, odd_node, pytest.param(odd_file, marks=posix)])
def test_a_user_error_is_escaped(tmp_path, cache, make):
    with pytest.raises(mxr_cache.UserError) as raised:
        mxr_cache.cached_session(make(tmp_path), cache, provider="cpu")
    assert r"\x1b[2J" in str(raised.value) and str(raised.value).isprintable()
