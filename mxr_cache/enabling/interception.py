"""What stands between the libraries and onnxruntime after enable()."""

import functools
import inspect
import logging
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session
from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions

from mxr_cache.building.choosing import GpuChoice
from mxr_cache.building.request import HARMLESS_SETTINGS, Request, check_request
from mxr_cache.enabling.carry_over import Calls, asked_providers, carry_over, copy_of
from mxr_cache.enabling.device_tensors import DeviceTensors
from mxr_cache.graph.model import ModelFile, describe_model
from mxr_cache.provider.discovery import listed_devices
from mxr_cache.provider.environment import program_variables
from mxr_cache.provider.machine import NO_RADEON, may_have_radeon
from mxr_cache.provider.search import Search
from mxr_cache.provider.sessions import OWN_SESSION
from mxr_cache.provider.setup import AMDGPU_EP, CPU, MIGRAPHX_EP, Provider
from mxr_cache.session import reasons
from mxr_cache.session.handle import CachedSession
from mxr_cache.session.shared import CpuOpener, SharedModel
from mxr_cache.session.sharing import shared_models
from mxr_cache.store.usage import Record, Usage
from mxr_cache.system.errors import UserError, log, one_line, printable
from mxr_cache.system.files import absolute, fingerprint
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
    pad_names_seen: set[str] = field(default_factory=set)  # in a model, or in a warning

    def covers(self, model: object) -> bool:
        if isinstance(model, str | os.PathLike):
            return self.patterns is None or any(map(absolute(model).match, self.patterns))
        return self.patterns is None and isinstance(model, bytes)

    @property
    def why_no_gpu(self) -> str | None:
        outcome = self.choice.outcome
        if isinstance(outcome, Provider):
            return (outcome.fallback_reason or "the provider is the CPU") if outcome.traits == CPU else None
        return one_line(outcome) if outcome else None

    def open_model(self, request: Request, cpu: CpuOpener) -> SharedModel:
        model = SharedModel(request, self.choice, cpu)
        if request.wait and (provider := model.scheduler.provider or self.choice.provider()).traits == CPU:
            raise UserError(provider.fallback_reason)
        model.start(cpu)
        names = model.signature.dim_names
        for name in request.pad.keys() - self.pad_names_seen - {*names} if names else ():
            request.warn(f"`pad` names '{name}', but this model's open dimensions are {', '.join(names)}")
        self.pad_names_seen.update(request.pad if names else ())
        return model


@dataclass
class Interception:
    """There is one in a process, from the first enable()."""

    open_as_asked: Callable[..., None] = Session.__init__
    rules: list[Rule] = field(default_factory=list)
    calls: "weakref.WeakKeyDictionary[Any, Calls]" = field(default_factory=weakref.WeakKeyDictionary)
    left_alone: set[str] = field(default_factory=set)  # the models whose usage record says so
    tensors: DeviceTensors = field(default_factory=DeviceTensors)

    def install(self) -> None:
        """On the classes themselves, so that it also holds for a library that has imported them already."""

        @functools.wraps(self.open_as_asked)
        def init(session: Session, *arguments: Any, **keywords: Any) -> None:
            vars(session).pop(CACHED, None)
            if OWN_SESSION.get() or not self.take_over(session, *arguments, **keywords):
                self.open_as_asked(session, *arguments, **keywords)

        self.tensors.install()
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
        if asked is None or not isinstance(path_or_bytes, str | os.PathLike | bytes):
            return False
        model: ModelFile = path_or_bytes if isinstance(path_or_bytes, bytes) else absolute(path_or_bytes)
        if not rule or (why := rule.why_no_gpu or other_accelerator(asked, calls or [])):
            self.leave_alone(model, rule, logging.INFO, why if rule else "no pattern of `models` matches it")
            return False
        on_cpu = [(CPU.ep_name, asked.get(CPU.ep_name, {}))]

        def open_on_cpu(file: ModelFile) -> Session:
            plain = object.__new__(Session)
            self.open_as_asked(plain, file, settings, on_cpu, **others)
            return kept_in_forks(plain)

        try:
            request = replace(rule.request, model=model, variables=program_variables())
            request = carry_over(request, rule.given, sess_options or SessionOptions(), calls, asked, others)
            settings = sess_options and copy_of(sess_options, calls or [])
            own_settings = settings and [
                getattr(settings, name) for name in (*HARMLESS_SETTINGS, "graph_optimization_level")
            ]
            cpu = CpuOpener(repr([own_settings, calls, on_cpu, others]), open_on_cpu)
            shared = shared_models(os.getpid()).get(request, lambda: rule.open_model(request, cpu))
            if shared.cpu_sessions:  # now, since the model's file may be gone by the first run
                shared.on_cpu(cpu)
            setattr(session, CACHED, CachedSession(shared, cpu, request.settings))
            self.tensors.find_gpu = functools.partial(gpu_of, rule.choice, weakref.ref(shared))
            return True
        except Exception as error:  # onnxruntime's errors have no common base
            why = one_line(error)
        self.open_as_asked(session, path_or_bytes, sess_options, providers, provider_options, **others)
        self.leave_alone(model, rule, logging.WARNING, why)  # unless that has raised
        return True

    def leave_alone(self, model: ModelFile, rule: Rule | None, level: int, why: object) -> None:
        name = describe_model(model)
        log.log(level, "%s", printable(f"This session is left as its library asked for it: {why} [{name}]"))
        if rule and name not in self.left_alone:
            self.left_alone.add(name)
            tag, files = fingerprint(name), [model] if isinstance(model, Path) else []
            usage = Usage(rule.request.cache_dir, tag[:8], Record(name if files else "", tag), files)
            usage.unsaved[(), reasons.LEFT_ALONE.format(why)] = 0
            usage.save()


def other_accelerator(asked: Iterable[str], calls: Calls) -> str | None:
    """Libraries name providers in hope. One that this onnxruntime lacks would be skipped, and so does not count."""
    if any(name.startswith(CHOOSES_PROVIDER) for name, _ in calls):
        return "its SessionOptions chooses a provider"
    others = [name for name in asked if name not in TAKEN_OVER]
    available = {*ort.get_available_providers(), *(entry.ep_name for entry in listed_devices())} if others else set()
    return next((f"it asks for {name}" for name in others if name in available), None)


def gpu_of(choice: GpuChoice, model: "weakref.ref[SharedModel]") -> Provider:
    shared = model()
    return (shared and shared.scheduler.provider) or choice.provider()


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


@functools.cache
def interception() -> Interception:
    installed = Interception(Session.__init__)
    installed.install()
    return installed


def add_rule(cache_dir: Any, models: Any, wait: bool, keywords: dict[str, Any]) -> str | None:
    """Returns why it does nothing, if so. Raises UserError for a bad argument, on every PC."""
    known = [name for name in inspect.signature(check_request).parameters if name != "model"]
    for name in keywords.keys() - known:
        raise UserError(f"enable() has no keyword `{name}`. It takes models, {', '.join(known)}.")
    pad = "auto" if keywords.get("pad") is None else keywords["pad"]
    request = check_request(b"", cache_dir, wait=wait, **keywords | {"pad": pad})
    request = replace(request, pads_automatically=request.pads_automatically or bool(request.pad), falls_back=True)
    request.setup(Provider(CPU))  # which refuses an option that places the cache
    patterns = None if models is None else patterns_argument(models)
    if not (request.wanted.library or may_have_radeon()):
        return NO_RADEON
    rule = Rule(patterns, request, set(keywords), GpuChoice(Search(request.wanted), request.options))
    if not rule.choice.search.plugins:
        with suppress(UserError):  # `provider` names one that this PC lacks
            rule.choice.provider()
    if not rule.why_no_gpu or interception.cache_info().currsize:
        interception().rules.append(rule)
    return rule.why_no_gpu


def patterns_argument(models: Any) -> list[str]:
    patterns = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    if not all(isinstance(pattern, str | os.PathLike) and Path(pattern).parts for pattern in patterns):
        raise UserError(f"`models` cannot be {models!r}. Give a list of patterns for paths, such as ['*/det*.onnx'].")
    return [os.path.expanduser(pattern) for pattern in patterns]
