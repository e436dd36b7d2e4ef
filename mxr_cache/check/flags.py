"""The command line's flags."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from mxr_cache.errors import UserError, say
from mxr_cache.files import absolute
from mxr_cache.providers import DATA_FOLDER, LEVELS, PROVIDERS
from mxr_cache.recipes import MODES
from mxr_cache_example import RESNET_NAME, __version__


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message}. See --help.")
        raise UserError(message)


def number(kind: Callable[[str], float], least: float, text: str) -> float:
    with suppress(ValueError):
        if least <= kind(text) < math.inf:
            return kind(text)
    wanted = "a whole number" if kind is int else "a number"
    raise argparse.ArgumentTypeError(f"'{text}' must be {wanted}, {least:g} or more")


def word(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def option_flag(text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"'{text}' must have the form KEY=VALUE")
    return key, str(absolute(value)) if key == DATA_FOLDER and value else value  # each start has its own folder


def dim_flag(text: str) -> tuple[str, float]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"'{text}' must have the form NAME=VALUE")
    return name, number(int, 0, size)


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(
        description="Run an ONNX model in each caching mode. Did it load from disk, and are its outputs right?",
        epilog="Exit codes: 0 all ok; 1 a mode failed or is inconclusive; 2 nothing could be checked; 130 interrupted.",
        allow_abbrev=False,
    )
    add, count, amount = parser.add_argument, partial(number, int, 1), partial(number, float, 0)
    many, modes = partial(add, action="append", default=[]), [*MODES, "safe", "all"]
    add("--model", metavar="PATH", type=absolute, default=RESNET_NAME, help="default %(default)s, fetched if missing")
    add("--provider", metavar="NAME", type=word, choices=PROVIDERS, default="auto", help="%(choices)s; default auto")
    add("--ep-library", metavar="PATH", type=absolute, help="a plugin library, or the folder that holds AMD's")
    add("--install-ep", action="store_true", help="have Windows ML install AMD's package")
    add("--device", metavar="N", type=partial(number, int, 0), default=0, help="which GPU, less mirrors; default 0")
    many("--option", metavar="KEY=VALUE", type=option_flag, help="a provider option; repeatable")
    many("--mode", metavar="NAME", type=word, choices=modes, help="%(choices)s; repeatable; default: the first three")
    many("--dim", metavar="NAME=SIZE", type=dim_flag, help="a symbolic dimension's size; repeatable; default 1")
    add("--inputs", metavar="FILE.npz", type=absolute, help="your own inputs, in place of seeded random ones")
    add("--optimization", metavar="LEVEL", type=word, choices=LEVELS, default="all", help="%(choices)s; default all")
    add("--rtol", metavar="X", type=amount, help="relative tolerance for 'close'; default: by the precision")
    add("--atol", metavar="X", type=amount, help="absolute tolerance for 'close'; default: by the output's magnitude")
    add("--check-cache", metavar="PATH", type=absolute, help="audit a MIGraphX cache folder or a compiled model file")
    add("--benchmark", metavar="N", type=count, default=0, help="also time N steady inferences")
    add("--out-dir", metavar="DIR", type=absolute, help="keep the compiled files here")
    add("--timeout", metavar="SECONDS", type=partial(number, float, 0.001), help="for each process; default none")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    add("--version", action="version", version=f"mxr-cache-example {__version__}")
    return parser.parse_args(argv)
