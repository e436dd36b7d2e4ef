"""Our errors and our log, and the one place where a provider's error text is read."""

import logging
import re
import sys
from enum import Enum
from typing import NamedTuple

log = logging.getLogger("mxr_cache_example")


class UserError(Exception):
    """Something that the user can mend. The text names the cause and the cure."""

    def __init__(self, text: object = "") -> None:
        super().__init__(printable(str(text)))


class NotCached(UserError):
    """only_if_cached was set, and going on would take a compile."""


class ModelChanged(UserError):
    """The model on disk is no longer the one that was opened."""

    def __init__(self, text: str = "The model changed while it was in use. Start again, now that it is written."):
        super().__init__(text)


class CompileFailed(UserError):
    """The provider crashed on the model, refused it or answered wrongly, and would do so again."""


class Passing(UserError):
    """Time, memory, disk space or the GPU was lacking, or a process was ended from outside. Another try may work."""


class Uncacheable(Exception):
    """No entry can serve this model and setup safely."""


def as_public(error: UserError) -> UserError:
    """The finer kinds are for our own use."""
    return NotCached(error) if isinstance(error, NotCached) else UserError(error)


class ArgumentNames(NamedTuple):
    """What a message calls each argument: the command has flags, and cached_session() has keywords."""

    ep_library: str
    provider: str
    device: str
    dim: str
    inputs: str
    timeout: str


FLAGS = ArgumentNames("--ep-library", "--provider", "--device", "--dim", "--inputs", "--timeout")
KEYWORDS = ArgumentNames("`ep_library`", "`provider`", "`device`", "`dims`", "run()", "`timeout`")


class Symptom(Enum):
    """What a provider's error means, by a pattern in its text. The more telling ones come first."""

    UMBRELLA_REFUSED = "allocator that is already registered"
    NAME_TAKEN = "library is already registered"
    RUNTIME_TOO_OLD = "requested API version"
    NO_ALLOCATOR = "Failed to find allocator"
    ONE_NODE_PARTITION = "Failed to find kernel"
    NO_SUCH_GPU = "HIP failure 101|Invalid device ID"
    GPU_UNUSABLE = "HIP failure 100|invalid device function"
    DENIED = r"Error 5\b"
    UNKNOWN_OPTION = "Unknown provider option"
    PART_WILL_NOT_LOAD = r"LoadDynamicLibrary\(\): failed to load library"
    NOT_A_PLUGIN = "CreateEpFactories|invalid ELF|file too short|Error 193|Bad EXE"
    WILL_NOT_LOAD = "Failed to load library|Error loading"
    MODEL_TOO_NEW = r"[Oo]pset \d+ is|IR version"
    NO_OPERATOR = "NOT_IMPLEMENTED|not a registered function"
    DISK_FULL = "No space left|not enough space|File too large"
    NO_PERMISSION = "Permission denied"
    OUT_OF_MEMORY = "MemoryError|bad.alloc|(?i:out ?of ?memory)|Failed to allocate|Cannot allocate memory"
    GPU_AWAY = "no ROCm-capable device|hipErrorNoDevice|(?i:device.{0,12} (busy|lost|removed|unavailable))"
    MIGRAPHX_FAILED = "Failed to call function"
    PATH_NOT_ANSI = "No mapping for the Unicode"
    PROGRAM_MISSING = "MXR cache file does not exist"
    SUBGRAPH_WEIGHTS = r"initializer name is not unique|optimized\.onnx failed.*In Node"
    OPEN_SHAPES = "dynamic input shapes|read MXR file for embedding"
    SEVERAL_PARTITIONS = "cannot be fused together"
    NODE_FAILED = "Non-zero status code"
    SHAPES_CLASH = "ShapeInferenceError"
    WRONG_INPUTS = "invalid dimensions|Invalid rank|Invalid input name|Required inputs|Unexpected input data"
    OTHER_GPU = "compiled for GPU architecture"


def symptoms(error: object) -> list[Symptom]:
    text = one_line(error)
    return [symptom for symptom in Symptom if re.search(symptom.value, text)]


def is_passing(error: object) -> bool:
    return bool({Symptom.OUT_OF_MEMORY, Symptom.DISK_FULL, Symptom.GPU_AWAY} & {*symptoms(error)})


def one_line(error: object) -> str:
    return " ".join(str(error).split()).rstrip(". ")


def printable(text: str) -> str:
    """Names in a model are anybody's text: escape whatever could steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show_status(text: str) -> None:
    """One line that is overwritten in place, on a terminal only."""
    if getattr(sys.stderr, "isatty", bool)():  # an application may have put anything there, or None
        print(f"\r{printable(text)[:78]:78}\r", end="", file=sys.stderr, flush=True)
