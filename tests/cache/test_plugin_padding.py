"""Where AMD's plugin pads the inputs itself, many shapes share one entry."""

import pytest
from caller import program_entries
from support.models import expected

from mxr_cache import NotCached
from mxr_cache.provider.discovery import plugin_at
from mxr_cache.provider.identity import libraries_beside
from mxr_cache.provider.plugin_padding import plugin_padding
from mxr_cache.provider.setup import Setup


@pytest.fixture
def padding(amd, standin):
    standin.library.write_text("AMD stand-in, which knows ORT_MIGRAPHX_COMPILE_BATCHES")
    if not any(b"COMPILE_BATCHES" in file.read_bytes() for file in libraries_beside(amd.library)):
        pytest.skip("needs release 2609 or later")
    return amd.with_env(ORT_MIGRAPHX_COMPILE_BATCHES="1,4,8")


def test_a_batch_is_served_by_the_entry_of_the_size_that_it_is_padded_to(start, padding, open_model, cache):
    assert start(padding, open_model, batches=[1, 3, 8]).y == [expected(0, batch) for batch in (1, 3, 8)]
    seen = start(padding, open_model, batches=[4, 2, 7, 3], only_if_cached=True)
    assert seen.y == [expected(0, batch) for batch in (4, 2, 7, 3)] and seen.outcomes == ["hit", "hit"]
    with pytest.raises(NotCached):
        seen.infer(9)
    assert len(program_entries(cache)) == padding.events("compile") == 3


def test_a_batch_above_the_largest_size_gets_its_own_entry(start, padding, open_model):
    seen = start(padding, open_model, batches=[9, 10, 9])
    assert (seen.y, seen.outcomes) == ([expected(0, batch) for batch in (9, 10, 9)], ["miss", "miss"])


@pytest.mark.parametrize(
    ("variables", "given", "padded"),
    [
        ({"COMPILE_BATCHES": "8, 4,x,0"}, (3, 5), (4, 5)),
        ({"COMPILE_BATCHES": "1,4"}, (5, 5), (5, 5)),
        ({"MAX_DYNAMIC_BATCH": "6"}, (5, 5), (8, 5)),
        ({"STATIC_PAD_SEQ": "1", "STATIC_PAD_SEQ_LEN": "64", "STATIC_PAD_INPUTS": "ids"}, (1, 5), (1, 64)),
        ({"STATIC_PAD_SEQ": "1", "STATIC_PAD_SEQ_LEN": "64", "STATIC_PAD_INPUTS": "ids:1"}, (1, 1), (1, 1)),
        ({"STATIC_PAD_SEQ_LEN": "64", "STATIC_PAD_INPUTS": "ids:1"}, (1, 5), (1, 5)),
    ],
)
def test_shapes_are_mapped_by_the_plugins_rules_if_its_release_pads(standin, variables, given, padded):
    setup = Setup(plugin_at(standin.library), {}, variables={f"ORT_MIGRAPHX_{k}": v for k, v in variables.items()})
    assert plugin_padding(setup) is None  # as on release 2608
    standin.library.write_text("ORT_MIGRAPHX_COMPILE_BATCHES")
    assert plugin_padding(setup).apply({"ids": given}, ["ids"]) == {"ids": padded}
