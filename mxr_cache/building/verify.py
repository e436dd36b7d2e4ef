"""Running a program beside the CPU, on the caller's inputs and on generated ones."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from mxr_cache.graph.compare import Arrays
from mxr_cache.graph.feeds import Feed, Inputs
from mxr_cache.graph.inputs import generate_inputs, partial_mask
from mxr_cache.graph.limits import Unfit, find_unfit
from mxr_cache.graph.model import Model, ModelFile, parse_model
from mxr_cache.provider.advice import loop_cure
from mxr_cache.provider.reference import CpuReference
from mxr_cache.provider.running import NARROW_FLOAT, run_to_arrays
from mxr_cache.provider.sessions import Placement, placement
from mxr_cache.provider.setup import Setup
from mxr_cache.system.errors import CompileFailed, UserError, one_line
from mxr_cache.system.lazy import cached_property
from mxr_cache.system.process import report_progress

ON_THE_CPU = "the CPU"  # the progress that a child reports meanwhile; otherwise it is the session's Placement


class NeedsInputs(UserError):
    """Generated inputs will not do for this model, so its compile must wait for the first run."""


class Verified(NamedTuple):
    doubt: str | None = None  # what could not be compared, and why
    scalars: tuple[str, ...] = ()  # the outputs to which the provider gives a dimension


@dataclass(frozen=True)
class Verifier:
    setup: Setup
    model: Model
    file: ModelFile
    dims: dict[str, int]
    inputs: Inputs  # its feed is empty before the first run
    unfit: Unfit
    cpu_fault: str | None = None  # why the CPU must not be tried again
    answers: dict[int, Arrays | None] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, setup: Setup, model: Model, file: ModelFile, dims: dict[str, int], inputs: Inputs) -> "Verifier":
        """Raises CompileFailed for what needs no compile to be refused."""
        unfit = Unfit({})
        if setup.traits.is_migraphx:
            for name in inputs.shapes.keys() - {arg.name for arg in model.signature.inputs}:
                why = "MIGraphX ignores an input that overrides an initializer"
                raise CompileFailed(f"{why}: export '{name}' as a plain input.")
            if model.may_be_unfit:
                unfit = find_unfit(parse_model(file), inputs.shapes)
        return cls(setup, model, file, dims, inputs, unfit)

    def require_fit(self, placed: Placement) -> None:
        if refusal := self.unfit.refusal(set(placed.provider_nodes), set(placed.cpu_nodes)):
            raise CompileFailed(refusal)

    @cached_property
    def cpu(self) -> CpuReference | str:
        """Or why there is none."""
        report_progress(ON_THE_CPU)
        try:
            return self.cpu_fault or CpuReference(self.model, self.file, self.setup, self.dims)
        except Exception as error:  # onnxruntime's errors have no common base
            return one_line(error)

    @cached_property
    def feeds(self) -> list[Feed]:
        """The caller's inputs first. They may be a warm-up, so generated ones follow, with partial masks among them."""
        narrow = {arg.name for arg in self.model.signature.inputs if NARROW_FLOAT.match(arg.type)}
        specs = tuple(spec._replace(dtype="f4") if spec.name in narrow else spec for spec in self.model.inputs)
        model, given = replace(self.model, inputs=specs), self.inputs.feed
        generated = generate_inputs(model, self.inputs.shapes)
        opposite = {name: np.asarray(-array) for name, array in generated.items() if array.dtype.kind == "f"}
        for name, array in generated.items():
            if array.dtype.kind in "iu" and array.ndim > 1 and np.all(array == 1):  # it may be a mask by another name
                opposite[name] = partial_mask(array)
        made_up = (generated, generate_inputs(model, self.inputs.shapes, varied=True), generated | opposite)
        own = [generated | given] if given else []
        return own + [given | values for values in made_up]

    def expected(self, number: int) -> Arrays | None:
        """The CPU's outputs for one of the feeds, unless it cannot run that."""
        if number not in self.answers and isinstance(self.cpu, CpuReference):
            report_progress(ON_THE_CPU)
            self.answers[number] = self.cpu.run(self.feeds[number])
        return self.answers.get(number)

    def first_feed(self) -> Feed:
        """One on which the program can be compiled. Raises NeedsInputs, or the CPU's error for the caller's inputs."""
        if isinstance(self.cpu, str):
            return self.feeds[0]
        if self.inputs.feed.keys() == self.inputs.shapes.keys() and self.inputs.feed and self.expected(0) is None:
            try:
                run_to_arrays(self.cpu.session, self.feeds[0])
            except Exception as error:  # MIGraphX would crash on them, or name no cause
                raise InvalidArgument(str(error)) from None
        for number, feed in enumerate(self.feeds):
            if self.inputs.feed or self.expected(number) is not None:
                return feed
        raise NeedsInputs("The CPU cannot run the model on generated inputs. Give real ones.")

    def run(self, session: Session, feed: Feed) -> Arrays:
        report_progress(placement(session, self.setup.traits))
        return run_to_arrays(session, feed)

    def verify(self, session: Session, is_final: Callable[[], bool] = lambda: True) -> Verified:
        """Raises CompileFailed. A session that has compiled is not final: the one that loads gets the most inputs."""
        first = None
        if self.setup.traits.is_migraphx:  # it may compile only now, and that must happen even if the CPU is no help
            first = self.run(session, self.first_feed())
        if isinstance(cpu := self.cpu, str):
            return Verified(f"the CPU cannot run the model: {cpu}")
        compared = 0
        scalars: tuple[str, ...] = ()
        unproven: set[frozenset[str]] = set()
        enough = bool(self.inputs.feed) + (self.generated_feeds_needed if is_final() else 1)
        for number, feed in enumerate(self.feeds):
            if (expected := self.expected(number)) is None:
                continue
            actual = first if first and feed is self.first_feed() else self.run(session, feed)
            report_progress(ON_THE_CPU)
            judgement = cpu.judge(feed, expected, actual)
            if judgement.match.verdict == "different":
                cure = "" if judgement.exchanged else f" {cure_for(placement(session, self.setup.traits))}"
                raise CompileFailed(f"The compiled program disagrees with the CPU. {judgement.describe()}{cure}")
            unproven = unproven & judgement.unproven if compared else judgement.unproven
            scalars = tuple(name for name, array in expected.items() if array.ndim < actual[name].ndim)
            compared += 1
            if not unproven and compared >= enough:
                break
        report_progress(placement(session, self.setup.traits))
        return Verified(self.describe_doubt(bool(compared), unproven), scalars)

    @property
    def generated_feeds_needed(self) -> int:
        return 3 if any(np.dtype(spec.dtype).kind in "iu" for spec in self.model.inputs if spec.dtype) else 2

    def describe_doubt(self, compared: bool, unproven: set[frozenset[str]]) -> str | None:
        if not compared:
            return "the CPU cannot run the model on the inputs that were tried"
        if self.model.random_outputs:
            return f"a random operator feeds the outputs {sorted(self.model.random_outputs)}"
        if unproven:
            return f"no input that was tried tells the outputs {sorted(set().union(*unproven))} from others"
        return None


def cure_for(placed: Placement) -> str:
    return loop_cure(placed.on_provider) or "Use the CPU provider, or try another driver or `optimization`."
