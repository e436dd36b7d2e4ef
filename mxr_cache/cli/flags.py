"""The command line's flags: the checker's, and those of the commands."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from mxr_cache.check.resnet import RESNET_NAME
from mxr_cache.provider.modes import MODES
from mxr_cache.provider.setup import DATA_FOLDER, LEVELS, PROVIDERS
from mxr_cache.system.errors import UserError
from mxr_cache.system.files import absolute
from mxr_cache.version import __version__

COMMANDS = {
    "run": "Run a Python program with its models on the AMD GPU, through the cache.",
    "stats": "Show how many runs the GPU answered, and why the CPU answered the rest.",
    "warm": "Compile a model ahead of time, so that cached_session() and enable() find it stored.",
    "list": "Show the entries of a cache.",
    "clear": "Remove entries from a cache. Other files stay.",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(allow_abbrev=False, **keywords)
        self.prog = self.prog.replace("__main__.py", "python -m mxr_cache")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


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


def dim_sizes_flag(text: str, least: int = 0) -> tuple[str, list[float]]:
    name, _, sizes = text.rpartition("=")
    if not name or not sizes.strip():
        raise argparse.ArgumentTypeError(f"'{text}' must have the form NAME=SIZE, with no spaces around the =")
    return name, [number(int, least, size) for size in sizes.removesuffix(",").split(",")]


def dim_flag(text: str) -> tuple[str, float]:
    name, sizes = dim_sizes_flag(text)
    if len(sizes) > 1:
        raise argparse.ArgumentTypeError(f"'{text}' must have one size. Only `warm` takes several")
    return name, sizes[0]


def add_provider_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--provider", metavar="NAME", type=word, choices=PROVIDERS, default="auto", help="%(choices)s; default auto")
    add("--ep-library", metavar="PATH", type=absolute, help="a plugin library, or AMD's folder; default MXR_EP_LIBRARY")
    add("--install-ep", action="store_true", help="have Windows ML install AMD's package")
    add(
        "--device",
        metavar="N",
        type=partial(number, int, 0),
        help="which GPU; default: a card before an integrated one",
    )
    add(
        "--option",
        metavar="KEY=VALUE",
        type=option_flag,
        action="append",
        default=[],
        help="for the provider; repeatable",
    )
    add("--optimization", metavar="LEVEL", type=word, choices=LEVELS, default="all", help="%(choices)s; default all")
    add("--timeout", metavar="SECONDS", type=partial(number, float, 0.001), help="for each process; default none")


def parse_command(command: str, argv: list[str]) -> argparse.Namespace:
    parser = Parser(description=COMMANDS[command])
    parser.prog += f" {command}"
    add, many = parser.add_argument, partial(parser.add_argument, action="append", default=[])
    if command == "clear":
        which = parser.add_mutually_exclusive_group(required=True)
        which.add_argument("--model", metavar="PATH", type=absolute, help="this model's entries, of every version")
        which.add_argument("--all", action="store_true", help="all our entries")
    if command == "warm":
        add("--model", metavar="PATH", type=absolute, required=True, help="the ONNX file")
        many("--dim", metavar="NAME=SIZES", type=dim_sizes_flag, help="as in N=1,4,8; repeatable; default 1")
        many("--inputs", metavar="FILE.npz", type=absolute, help="inputs whose shapes to compile for; repeatable")
        sizes = partial(dim_sizes_flag, least=1)
        many("--pad", metavar="NAME=SIZES", type=sizes, help="prove the padding, and compile each size; repeatable")
        add_provider_flags(parser)
    add("--cache-dir", metavar="DIR", type=absolute, help="default: MXR_CACHE_DIR, or mxr-cache in your cache folder")
    if command == "run":
        parser.usage = "%(prog)s [flags] (SCRIPT | -m MODULE) [ARGS]"
        add("--wait", action="store_true", help="wait for each compile, where else the CPU answers meanwhile")
        add("-m", action="store_true", help="the program is a module")
        add("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
        add_provider_flags(parser)
        parser.set_defaults(provider=None, optimization=None)  # a library's own optimization level then holds
    else:
        add("--json", action="store_true", help="print one JSON object")
    return parser.parse_args(argv)


def parse_flags(argv: list[str]) -> argparse.Namespace:
    commands = "".join(f"  {name:7}{purpose}\n" for name, purpose in COMMANDS.items())
    parser = Parser(
        usage="%(prog)s [COMMAND] [flags]",
        description=f"commands, each with its own --help:\n{commands}\n"
        "With no command, the checker runs an ONNX model in each caching mode.\n"
        "Did it load from disk, and are its outputs right?",
        epilog="The checker's exit codes: 0 all ok; 1 something is not; 2 nothing could be checked; 130 interrupted.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, count, amount = parser.add_argument, partial(number, int, 1), partial(number, float, 0)
    many, modes = partial(add, action="append", default=[]), [*MODES, "safe", "all"]
    add("--model", metavar="PATH", type=absolute, default=RESNET_NAME, help="default %(default)s, fetched if missing")
    add_provider_flags(parser)
    many("--mode", metavar="NAME", type=word, choices=modes, help="%(choices)s; repeatable; default: the first three")
    many("--dim", metavar="NAME=SIZE", type=dim_flag, help="a symbolic dimension's size; repeatable; default 1")
    add("--inputs", metavar="FILE.npz", type=absolute, help="your own inputs, in place of seeded random ones")
    add("--rtol", metavar="X", type=amount, help="relative tolerance for 'close'; default: by the precision")
    add("--atol", metavar="X", type=amount, help="absolute tolerance for 'close'; default: by the output's magnitude")
    add("--check-cache", metavar="PATH", type=absolute, help="audit a MIGraphX cache folder or a compiled model file")
    add("--benchmark", metavar="N", type=count, default=0, help="also time N steady inferences")
    add("--out-dir", metavar="DIR", type=absolute, help="keep the compiled files here")
    add("--json", action="store_true", help="print one JSON object in place of the text")
    add("--version", action="version", version=f"mxr-cache-example {__version__}")
    return parser.parse_args(argv)
