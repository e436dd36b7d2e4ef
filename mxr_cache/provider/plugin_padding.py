"""AMD's plugin can pad the inputs itself. Then many shapes share one program, and one entry."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mxr_cache.graph.inputs import Shapes
from mxr_cache.provider.identity import libraries_beside
from mxr_cache.provider.setup import ON, Setup

PADDING_SETTING = re.compile("dynamic_batch|compile_batches|static_pad", re.IGNORECASE)


def plugin_may_pad(setup: Setup) -> bool:
    return any(map(PADDING_SETTING.search, setup.options | setup.variables))


@dataclass(frozen=True)
class PluginPadding:
    batches: tuple[int, ...] = ()  # the sizes that axis 0 is padded to
    axes: Mapping[str, int] = field(default_factory=dict)  # the inputs whose sequence is padded, and along which axis
    length: int = 0
    mask_decides: bool = False  # the length is that of attention_mask, if there is one

    def apply(self, shapes: Shapes, order: Sequence[str]) -> Shapes:
        """The shapes that the program is compiled for. `order` is that of the model's inputs."""
        batch = next((shapes[name][0] for name in order if shapes.get(name)), 0)
        bucket = min((size for size in self.batches if size >= batch > 0), default=batch)
        padded = {name: (bucket, *shape[1:]) if shape[:1] == (batch,) else shape for name, shape in shapes.items()}
        mask = shapes.get("attention_mask", ())
        length = mask[1] if self.mask_decides and len(mask) > 1 else self.length
        axes = {name: axis for name, axis in self.axes.items() if axis < len(shapes.get(name, ()))}
        extent = next((shapes[name][axis] for name, axis in axes.items() if 1 < shapes[name][axis] < length), None)
        for name, axis in axes.items():
            if shapes[name][axis] == extent:
                padded[name] = (*shapes[name][:axis], length, *shapes[name][axis + 1 :])
        return padded


def plugin_padding(setup: Setup) -> PluginPadding | None:
    """Releases before 2609 ignore these settings, and only their libraries tell which they are."""
    if not plugin_may_pad(setup):
        return None
    libraries = [path for path in libraries_beside(setup.provider.library) if re.search("-(ep|backend)[.]", path.name)]
    if not any(b"ORT_MIGRAPHX_COMPILE_BATCHES" in path.read_bytes() for path in libraries):
        return None
    settings = {key.rpartition(".")[2]: value for key, value in setup.options.items()}
    settings |= {name.removeprefix("ORT_MIGRAPHX_").lower(): value for name, value in setup.variables.items()}

    def numbers(name: str) -> list[int]:
        return [int(word) for word in settings.get(name, "").split(",") if word.strip().isdecimal() and int(word)]

    most = max(numbers("max_dynamic_batch"), default=0)
    batches = numbers("compile_batches") or [2**power for power in range((2 * most - 1).bit_length()) if most]
    named = re.findall(r"([^,:\s]+)(?:\s*:\s*(\d+))?", settings.get("static_pad_inputs", ""))
    axes = {name: int(axis or 1) for name, axis in named if settings.get("static_pad_seq", "").lower() in ON}
    length = max(numbers("static_pad_seq_len"), default=0)
    return PluginPadding(tuple(batches), axes, length, "ORT_MIGRAPHX_STATIC_PAD_SEQ_LEN" not in setup.variables)
