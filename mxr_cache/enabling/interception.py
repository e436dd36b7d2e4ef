"""enable(): every new InferenceSession of the process runs on the AMD GPU, through the cache."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session
from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions

from mxr_cache.building.choosing import GpuChoice
from mxr_cache.building.request import Request, check_request
from mxr_cache.enabling.carry_over import Calls, asked_providers, carry_over, copy_of
from mxr_cache.provider.environment import program_variables
from mxr_cache.provider.gpus import may_have_radeon
from mxr_cache.provider.sessions import OWN_SESSION
from mxr_cache.provider.setup import AMDGPU_EP, CPU, MIGRAPHX_EP, Provider
from mxr_cache.session.handle import CachedSession
from mxr_cache.session.lookup import Lookup
from mxr_cache.session.opening import make_runner
from mxr_cache.session.runner import Runner
from mxr_cache.system.errors import UserError, one_line
from mxr_cache.system.files import absolute
from mxr_cache.system.forks import kept_in_forks

TAKEN_OVER = {CPU.ep_name, MIGRAPHX_EP.ep_name, AMDGPU_EP.ep_name, "AzureExecutionProvider"}  # Azure's computes nothing
CHOOSES_PROVIDER = ("add_provider", "set_provider_selection_policy")  # how those methods of SessionOptions begin
CACHED = "_mxr_cached_session"  # the attribute in which a library's session keeps the one that does its work


@dataclass(frozen=True)
class Rule:
    patterns: list[str] | None
    request: Request  # for any model
    given: set[str]  # the keywords that enable() was called with
    choice: GpuChoice

    def covers(self, model: object) -> bool:
        if isinstance(model, str | os.PathLike):
            return self.patterns is None or any(map(absolute(model).match, self.patterns))
        return self.patterns is None and isinstance(model, bytes)

    @property
    def has_no_gpu(self) -> bool:
        outcome = self.choice.outcome
        return isinstance(outcome, UserError) or (isinstance(outcome, Provider) and outcome.traits == CPU)


@dataclass
class Interception:
    """What stands between the libraries and onnxruntime. There is one in a process, from the first enable()."""

    open_as_asked: Callable[..., None] = Session.__init__
    rules: list[Rule] = field(default_factory=list)
    calls: "weakref.WeakKeyDictionary[Any, Calls]" = field(default_factory=weakref.WeakKeyDictionary)

    def install(self) -> None:
        """On the classes themselves, so that it also holds for a library that has imported them already."""

        @functools.wraps(self.open_as_asked)
        def init(session: Session, *arguments: Any, **keywords: Any) -> None:
            vars(session).pop(CACHED, None)
            if OWN_SESSION.get() or not self.take_over(session, *arguments, **keywords):
                self.open_as_asked(session, *arguments, **keywords)

        Session.__init__, Session.__getattr__ = init, attribute_of_cached
        for name in vars(CachedSession):
            if not name.startswith("_") and hasattr(Session, name):
                setattr(Session, name, forwarding(name, getattr(Session, name)))
        for name in dir(SessionOptions):
            if name == "__init__" or name.startswith(("add_", "register_", "set_")):
                setattr(SessionOptions, name, self.recording(name, getattr(SessionOptions, name)))

    def recording(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def record(settings: Any, *arguments: Any, **keywords: Any) -> Any:
            result = method(settings, *arguments, **keywords)
            if name == "__init__":
                self.calls[settings] = []
            elif settings in self.calls:
                self.calls[settings].append((name, [*arguments, *keywords.values()]))
            return result

        return record

    def take_over(
        self,
        session: Session,
        path_or_bytes: Any = None,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **others: Any,
    ) -> bool:
        """Make a cached session of one that is being created. Returns whether it did."""
        rule = next((rule for rule in reversed(self.rules) if rule.covers(path_or_bytes)), None)
        asked = asked_providers(providers, provider_options)
        calls = self.calls.get(sess_options) if isinstance(sess_options, SessionOptions) else []
        chose_device = any(name.startswith(CHOOSES_PROVIDER) for name, _ in calls or ())
        if not rule or rule.has_no_gpu or asked is None or not asked.keys() <= TAKEN_OVER or chose_device:
            return False
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else absolute(path_or_bytes)
        request = replace(rule.request, model=model, variables=program_variables())

        def open_on_cpu() -> Session:
            plain = object.__new__(Session)
            on_cpu = [(CPU.ep_name, asked.get(CPU.ep_name, {}))]
            lookup.source.use(lambda file: self.open_as_asked(plain, file, settings, on_cpu, **others))
            return kept_in_forks(plain)

        try:
            request = carry_over(request, rule.given, sess_options or SessionOptions(), calls, asked, others)
            settings = sess_options and copy_of(sess_options, calls or [])
            lookup = Lookup(request, rule.choice)
            setattr(session, CACHED, CachedSession(start_runner(lookup, open_on_cpu)))
            return True
        except Exception as error:  # onnxruntime's errors have no common base
            why = one_line(error)
        self.open_as_asked(session, path_or_bytes, sess_options, providers, provider_options, **others)
        request.warn(f"This session is left as its library asked for it: {why}")  # unless that has raised
        return True


def forwarding(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """The library's session keeps its class, so a subclass keeps its methods, and reaches ours through super()."""

    @functools.wraps(method)
    def forward(session: Session, *arguments: Any, **keywords: Any) -> Any:
        if cached := vars(session).get(CACHED):
            return getattr(cached, name)(*arguments, **keywords)
        return method(session, *arguments, **keywords)

    return forward


def attribute_of_cached(session: Session, name: str) -> Any:
    if CACHED not in vars(session):
        raise AttributeError(f"{type(session).__name__!r} object has no attribute {name!r}")
    return getattr(vars(session)[CACHED], name)


def start_runner(lookup: Lookup, open_on_cpu: Callable[[], Session]) -> Runner:
    """`dims` applies to the models that have those dimensions."""
    if dims := lookup.request.dims:
        known = lookup.declared.dim_names
        lookup.request = replace(lookup.request, dims={name: size for name, size in dims.items() if name in known})
    if lookup.request.wait and (provider := lookup.find_provider()).traits == CPU:
        raise UserError(provider.fallback_reason)
    runner = make_runner(lookup, open_on_cpu)
    runner.start()
    return runner


@functools.cache
def interception() -> Interception:
    installed = Interception(Session.__init__)
    installed.install()
    return installed


def enable(
    cache_dir: str | os.PathLike[str] | None = None,
    *,
    models: Iterable[str] | None = None,
    wait: bool = False,
    **keywords: Any,
) -> None:
    """From now on, run each new InferenceSession that asks for the CPU, for MIGraphX or for nothing on the AMD GPU.

    It takes the keywords of cached_session(). `models` has patterns for the model's path, as in Path.match(). A later
    call adds to the earlier ones, and wins where both match. With no AMD GPU it changes nothing.
    """
    known = [name for name in inspect.signature(check_request).parameters if name != "model"]
    for name in keywords.keys() - known:
        raise UserError(f"enable() has no keyword `{name}`. It takes models, {', '.join(known)}.")
    request = check_request(b"", cache_dir, wait=wait, **keywords)
    request.setup(Provider(CPU))  # which refuses an option that places the cache
    patterns = None if models is None else patterns_argument(models)
    if not (request.wanted.library or may_have_radeon()):
        return
    rule = Rule(patterns, request, set(keywords), GpuChoice(request.wanted, request.options))
    if not rule.choice.search.plugins:
        with suppress(UserError):  # `provider` names one that this PC lacks
            rule.choice.provider()
    if not rule.has_no_gpu or interception.cache_info().currsize:
        interception().rules.append(rule)


def patterns_argument(models: Any) -> list[str]:
    patterns = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    if not all(isinstance(pattern, str | os.PathLike) and Path(pattern).parts for pattern in patterns):
        raise UserError(f"`models` cannot be {models!r}. Give a list of patterns for paths, such as ['*/det*.onnx'].")
    return [os.path.expanduser(pattern) for pattern in patterns]
