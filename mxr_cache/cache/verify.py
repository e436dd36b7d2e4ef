"""Running a program beside the CPU, on the caller's inputs and on generated ones."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from mxr_cache.cache.entry import NO_FIXES, OutputFixes
from mxr_cache.cache.inputs import Inputs
from mxr_cache.cache.padding import Padding, prove_padding
from mxr_cache.compare import Arrays
from mxr_cache.errors import CompileFailed, Unsuitable, UserError, one_line
from mxr_cache.inputs import generate_inputs
from mxr_cache.lazy import cached_property
from mxr_cache.model import Model, ModelFile
from mxr_cache.process import CALLERS_MISTAKES, report_progress
from mxr_cache.provider.reference import CpuReference, Feed
from mxr_cache.provider.running import NARROW_FLOAT, run_to_arrays
from mxr_cache.provider.sessions import placement
from mxr_cache.provider.setup import Setup

ON_THE_CPU = "the CPU"  # the progress that a child reports meanwhile; otherwise it is the session's Placement


class NeedsInputs(UserError):
    """Generated inputs will not do for this model, so its compile must wait for the first run."""


class Verified(NamedTuple):
    doubt: str | None = None  # what could not be compared, and why
    fixes: OutputFixes = NO_FIXES


@dataclass(frozen=True)
class Verifier:
    setup: Setup
    model: Model
    file: ModelFile
    dims: dict[str, int]
    inputs: Inputs  # its feed is empty before the first run
    padding: Padding
    cpu_fault: str | None = None  # why the CPU must not be tried again
    answers: dict[int, Arrays | None] = field(default_factory=dict, init=False)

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
        """The caller's inputs first. The others are taken until every output has been told from the others."""
        narrow = {arg.name for arg in self.model.signature.inputs if NARROW_FLOAT.match(arg.type)}
        specs = tuple(spec._replace(dtype="f4") if spec.name in narrow else spec for spec in self.model.inputs)
        model, given = replace(self.model, inputs=specs), self.inputs.feed
        generated = generate_inputs(model, self.inputs.shapes)
        opposite = {name: np.asarray(-array) for name, array in generated.items() if array.dtype.kind == "f"}
        # Other sizes and indices would cost other compiles.
        kept = {name: value for name, value in given.items() if model.data_shaped and name not in opposite}
        made_up = (generated, generate_inputs(model, self.inputs.shapes, varied=True), generated | opposite)
        own = [generated | given] if given else []
        return own + [given | values | kept for values in made_up]

    @property
    def one_feed_is_enough(self) -> bool:
        """A caller's inputs may be a warm-up, so generated ones follow, unless those would cost another compile."""
        arrays = (value for value in self.inputs.feed.values() if isinstance(value, np.ndarray))
        is_warm_up = not any(array.size and (array != array.flat[0]).any() for array in arrays)
        return not self.inputs.feed or (self.model.data_shaped and not is_warm_up)

    def expected(self, number: int) -> Arrays | None:
        """The CPU's outputs for one of the feeds, unless it cannot run that."""
        if number not in self.answers and isinstance(self.cpu, CpuReference):
            report_progress(ON_THE_CPU)
            self.answers[number] = self.cpu.run(self.feeds[number])
        return self.answers.get(number)

    def first_feed(self) -> Feed:
        """One on which the program can be compiled. Raises NeedsInputs."""
        for number, feed in enumerate(self.feeds):
            if self.inputs.feed or isinstance(self.cpu, str) or self.expected(number) is not None:
                return feed
        raise NeedsInputs("The CPU cannot run the model on generated inputs. Give real ones.")

    def run(self, session: Session, feed: Feed) -> Arrays:
        report_progress(placement(session, self.setup.traits))
        try:
            return run_to_arrays(session, feed)
        except CALLERS_MISTAKES:
            raise
        except Exception:
            self.blame_the_feed(feed)
            report_progress(placement(session, self.setup.traits))
            raise

    def blame_the_feed(self, feed: Feed) -> None:
        """If the CPU fails on it too, that is the caller's mistake, and the CPU says it better."""
        try:
            if isinstance(self.cpu, CpuReference):
                run_to_arrays(self.cpu.session, feed)
        except Exception as error:
            raise InvalidArgument(str(error)) from None

    def verify(self, session: Session) -> Verified:
        """Raises CompileFailed."""
        first = None
        if self.setup.traits.is_migraphx:  # it may compile only now, and that must happen even if the CPU is no help
            first = self.run(session, self.first_feed())
        if isinstance(cpu := self.cpu, str):
            if self.padding.padded_dims(self.inputs.shapes):
                raise Unsuitable(f"The CPU cannot run the model, so `pad` cannot be checked: {cpu}. Leave it out.")
            return Verified(f"the CPU cannot run the model: {cpu}")
        compared: list[Feed] = []
        unproven: set[frozenset[str]] = set()
        scalars: list[str] = []
        for number, feed in enumerate(self.feeds):
            if (expected := self.expected(number)) is None:
                continue
            actual = first if first and feed is self.first_feed() else self.run(session, feed)
            report_progress(ON_THE_CPU)
            judgement = cpu.judge(feed, expected, actual)
            if judgement.match.verdict == "different":
                cure = "" if judgement.exchanged else f" {self.cure_for(feed)}"
                raise CompileFailed(f"The compiled program disagrees with the CPU. {judgement.describe()}{cure}")
            unproven = unproven & judgement.unproven if compared else judgement.unproven
            scalars = [name for name, array in expected.items() if array.ndim < actual[name].ndim]
            compared.append(feed)
            if not unproven and (len(compared) > 1 or self.one_feed_is_enough):
                break
        report_progress(placement(session, self.setup.traits))
        cut_axes = prove_padding(self.padding, self.inputs.shapes, session, cpu, compared)
        return Verified(self.describe_doubt(bool(compared), unproven), OutputFixes(cut_axes, scalars))

    def cure_for(self, feed: Feed) -> str:
        for name in feed.keys() - {arg.name for arg in self.model.signature.inputs}:
            return f"The provider may ignore an input that overrides an initializer: export '{name}' as a plain input."
        return "Use the CPU provider, or try another driver or `optimization`."

    def describe_doubt(self, compared: bool, unproven: set[frozenset[str]]) -> str | None:
        if not compared:
            return "the CPU cannot run the model on the inputs that were tried"
        if self.model.random_outputs:
            return f"a random operator feeds the outputs {sorted(self.model.random_outputs)}"
        if unproven:
            return f"no input that was tried tells the outputs {sorted(set().union(*unproven))} from others"
        return None
