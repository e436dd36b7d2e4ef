"""How the providers differ, and the values that say which one to use and how."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mxr_cache.graph.model import Model
from mxr_cache.provider.environment import (
    CACHE_DIR_VARIABLE,
    VISIBLE_GPUS,
    Options,
    program_variables,
    with_absolute_files,
)
from mxr_cache.provider.machine import LIBRARY_VARIABLE
from mxr_cache.provider.modes import (
    Recipe,
    open_cache_dir,
    open_dml_export,
    open_env_var,
    open_epcontext,
    open_optimized_model,
)
from mxr_cache.system.errors import FLAGS, ArgumentNames, UserError
from mxr_cache.system.files import absolute, path_from_variable


@dataclass(frozen=True)
class Traits:
    """All that differs from one provider to the next."""

    name: str
    ep_name: str
    recipes: Mapping[str, Recipe] = field(compare=False)  # by mode; a partial() is unequal to its copy in a child
    cache_mode: str | None  # the mode that cached_session() builds on
    cache_option: str | None = None  # only MIGraphX has these two
    cache_variable: str | None = None
    defaults: Options = field(default_factory=dict)
    confuses_shapes: bool = False  # with open dimensions, its cache returns another shape's outputs

    @property
    def is_migraphx(self) -> bool:
        """MIGraphX has a program for each set of input shapes, and compiles unasked whenever it cannot load one."""
        return self.cache_option is not None


MIGRAPHX_EP = Traits(
    name="amdgpu",
    ep_name="MIGraphXExecutionProvider",
    recipes={
        "cache_dir": open_cache_dir,
        "env_var": open_env_var,
        "epcontext": open_epcontext,
        "epcontext_embedded": partial(open_epcontext, embed=True),
    },
    cache_mode="cache_dir",
    cache_option="cache_dir",
    cache_variable=CACHE_DIR_VARIABLE,
)
AMDGPU_EP = replace(MIGRAPHX_EP, ep_name="AMDGPUExecutionProvider", defaults={"profile": "migraphx"})
BUILT_IN = Traits(
    name="migraphx",
    ep_name="MIGraphXExecutionProvider",
    recipes={
        "cache_dir": partial(open_cache_dir, option="migraphx_model_cache_dir"),
        "env_var": partial(open_env_var, name="ORT_MIGRAPHX_MODEL_CACHE_PATH"),
    },
    cache_mode="cache_dir",
    cache_option="migraphx_model_cache_dir",
    cache_variable="ORT_MIGRAPHX_MODEL_CACHE_PATH",
    confuses_shapes=True,
)
OTHER_PLUGIN = Traits(
    name="plugin",
    ep_name="",
    recipes={
        "epcontext": partial(open_epcontext, amd=False),
        "epcontext_embedded": partial(open_epcontext, embed=True, amd=False),
    },
    cache_mode="epcontext",
)
DIRECTML = Traits("directml", "DmlExecutionProvider", {"dml_export": open_dml_export}, cache_mode=None)
CPU = Traits("cpu", "CPUExecutionProvider", {"optimized_model": open_optimized_model}, cache_mode="optimized_model")
PROVIDERS = ("auto", "amdgpu", "migraphx", "directml", "cpu")
LEVELS = {"disable": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
# Settings of every provider generation that say where, or whether, programs are stored.
CACHE_OPTION = re.compile(r"(^|[._])cache_dir$|migraphx_(save|load)_(compiled|model)|ep\.context_|optimized_model")
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
ON = ("1", "true", "on", "enable", "enabled")


class DeviceRequest(NamedTuple):
    """What the user asked to run on."""

    provider: str = "auto"
    library: Path | None = None
    device: int | None = None  # None: a card before an integrated GPU
    argument_names: ArgumentNames = FLAGS

    def with_default_library(self) -> "DeviceRequest":
        """The variable's library, unless a library is given or the provider is no plugin."""
        library = path_from_variable(LIBRARY_VARIABLE)
        if self.library or not library or self.provider not in ("auto", "amdgpu"):
            return self
        return self._replace(library=library, argument_names=self.argument_names._replace(ep_library=LIBRARY_VARIABLE))


class Gpu(NamedTuple):
    """A GPU as the report lists it."""

    name: str
    adapter: int | None  # Windows' number for it
    arch: str | None = None
    device: int | None = None  # the number for --device, or None if it cannot be used
    used: bool = False
    reason: str | None = None  # why it cannot


@dataclass(frozen=True)
class Provider:
    traits: Traits
    library: Path | None = None
    wheel: str | None = None  # the module that holds the library
    index: int = 0  # which of the machine's real GPUs
    device: str | None = None  # that GPU's label
    gpu: Gpu | None = None
    listed: int = 0  # which of the real GPUs that the library lists: it may drop some
    position: int = 0  # where it does, mirrors included
    visible: int | None = None  # the only HIP device that the library may see, if it would else drop this GPU
    doubtful: bool = False  # only a trial shows whether it works
    too_old: bool = False  # for MIGraphX, by its PCI number
    mirrors: tuple[Gpu, ...] = ()  # the adapters that were left out
    is_card: bool = False  # and not an integrated GPU
    default_device: int | None = None  # the GPU that comes first on this machine, where that is known
    substitute_for: int | None = None  # the device that was tried first, and failed
    is_stopgap: bool = False  # it is a substitute, and that device's failure may pass
    passed_over: tuple[str, ...] = ()
    fallback_reason: str | None = None
    gpus: tuple[Gpu, ...] = ()  # all that were seen on the way to this one

    @property
    def adapter(self) -> int:
        return (self.gpu and self.gpu.adapter) or 0

    @property
    def hip_device(self) -> int:
        """Known only on the back end, which lists its GPUs in HIP's order."""
        return self.position if self.visible is None else self.visible

    @property
    def variables(self) -> Options:
        return {} if self.visible is None else {VISIBLE_GPUS: str(self.visible)}


@dataclass(frozen=True)
class Setup:
    """What every start of one model shares."""

    provider: Provider
    options: Options
    optimization: str = "all"
    settings: Mapping[str, object] = field(default_factory=dict)  # attributes of SessionOptions
    variables: Options = field(default_factory=program_variables)  # as they were at first, for every later session

    @property
    def traits(self) -> Traits:
        return self.provider.traits

    @property
    def data_folder(self) -> Path | None:
        return absolute(self.options[DATA_FOLDER]) if self.options.get(DATA_FOLDER) else None

    def switched_on(self, *endings: str) -> str | None:
        """The option or variable, if any, that has one of these names and is on."""
        on = [key for key, value in (self.options | self.variables).items() if value.lower() in ON]
        return next((key for key in on if key.lower().endswith(endings)), None)

    @property
    def uses_half(self) -> bool:
        return bool(self.switched_on("fp16_enable", "bf16_enable"))

    def on_cpu(self) -> "Setup":
        """For the answers that this setup should give."""
        return Setup(Provider(CPU), {key: value for key, value in self.options.items() if key == DATA_FOLDER})

    def cache_bypass(self) -> str | None:
        return self.switched_on("force_recompile", "disable_caching")

    def mixes_branches(self, model: Model) -> str | None:
        """A program is named after its tensors, so branches that are compiled apart can share one."""
        switch = self.switched_on("cpu_control_flow")
        if not (switch and self.traits.is_migraphx and model.twin_branches):
            return None
        return f"with {switch}, subgraphs that name their tensors alike share one .mxr. Turn it off, or rename them."


def make_setup(provider: Provider, options: Options, optimization: str = "all") -> Setup:
    own = provider.traits.cache_option
    for key in options:
        if CACHE_OPTION.search(key):
            other = f"This provider's cache option is '{own}', not '{key}'. " if own not in (None, key) else ""
            raise UserError(
                f"{other}Leave out the option '{key}': the cache's place is set for you. The command's --out-dir keeps "
                "the compiled files, and its --check-cache audits a cache of your own."
            )
    return Setup(provider, provider.traits.defaults | with_absolute_files(options), optimization)
