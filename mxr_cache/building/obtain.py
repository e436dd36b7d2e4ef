"""Getting the program for some inputs: from the cache, or else by a build, or else with no cache at all."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from mxr_cache.building.compiling import build_entry, children_for
from mxr_cache.building.proof import Proof, Prover
from mxr_cache.building.request import Request
from mxr_cache.building.verify import Verified, Verifier
from mxr_cache.graph.feeds import Inputs
from mxr_cache.graph.inputs import Shapes, describe_shapes
from mxr_cache.graph.model import ModelFile, describe_model
from mxr_cache.graph.padding import Dimension
from mxr_cache.provider.advice import advise
from mxr_cache.provider.reference import Feed
from mxr_cache.provider.sessions import open_in, placement
from mxr_cache.provider.setup import CPU, DATA_FOLDER, Provider
from mxr_cache.session.lookup import Lookup
from mxr_cache.session.program import Program
from mxr_cache.store.entry import Entry, Manifest, remove_entry
from mxr_cache.store.evict import evict
from mxr_cache.store.folder import Store, has_room, key_tag, version_tag
from mxr_cache.store.key import Key
from mxr_cache.store.migrate import old_seeds
from mxr_cache.system.errors import CompileFailed, NotCached, Uncacheable, UserError
from mxr_cache.system.process import CALLERS_MISTAKES, EXITING, Failure, NoChild, call_here
from mxr_cache.system.temporary import TemporaryFolder


def obtain_program(lookup: Lookup, inputs: Inputs) -> Program:
    """Raises UserError, or onnxruntime's own error for inputs that do not suit the model."""
    request = lookup.request
    try:
        if bypass := lookup.setup.cache_bypass():
            raise Uncacheable(f"the option {bypass} turns the cache off")
        lookup.store.refresh()  # another process may have stored it by now
        return lookup.load_stored(inputs.shapes) or build_somewhere(lookup, inputs)
    except Uncacheable as why:
        if request.only_if_cached:
            raise not_cached(request, str(why)) from None
        if request.must_store:
            raise UserError(f"The program cannot be stored: {advise(why)}") from None
        if not request.wait:
            raise UserError(f"It could only compile in this process: {why}. Use wait=True to allow that.") from None
        untimed = ", and `timeout` is not enforced" if request.timeout else ""
        here = f" It compiles in this process{untimed}." if lookup.setup.traits != CPU or untimed else ""
        if lookup.why_uncached != str(why):
            request.warn(f"Not cached: {advise(why, argument_names=request.argument_names)}{here}")
        lookup.why_uncached = str(why)
    return lookup.source.use(lambda file: open_uncached(lookup, file, inputs))


def not_cached(request: Request, why: str) -> NotCached:
    return NotCached(f"The model {describe_model(request.model)} is not cached: {why}.")


def build_somewhere(lookup: Lookup, inputs: Inputs) -> Program:
    """In the cache, or where that is full or read-only, in a temporary one."""
    setup, source = lookup.setup, lookup.source
    model = source.model  # which names whatever is wrong with it
    if not setup.traits.cache_mode:
        raise Uncacheable(f"the provider {setup.traits.name} has no cache")
    if model.data and (setup.data_folder or not source.data.keys() >= set(model.data)):
        raise Uncacheable(f"its external data was not beside it. Keep it there, and leave out {DATA_FOLDER}")
    if why := setup.mixes_branches(model):
        raise Uncacheable(why)
    key = lookup.key(inputs.shapes)
    has_seeds = any(lookup.entries(key)) or bool(old_seeds(lookup.store, key, setup))
    if lookup.request.only_if_cached and not has_seeds:
        raise not_cached(lookup.request, lookup.store.explain_miss(key, source.path))
    try:
        return build_and_load(lookup, lookup.store, key, inputs)
    except OSError as error:
        if lookup.request.must_store:
            raise Uncacheable(f"{error}. Choose a --cache-dir that can be written") from None
        if setup.traits == CPU and not has_seeds:  # a temporary entry would save it nothing
            raise Uncacheable(str(error)) from None
        if not lookup.why_uncached:
            lookup.request.warn(f"Not cached: {advise(error, argument_names=lookup.request.argument_names)}")
        lookup.why_uncached = str(error)
    try:
        if not lookup.spare:
            folder = TemporaryFolder()
            lookup.spare = Store(folder.path), folder
        return build_and_load(lookup, lookup.spare[0], key, inputs)
    except OSError as error:
        raise Uncacheable(f"no temporary folder can take it either: {error}") from None


@contextmanager
def building_alone(request: Request, store: Store, key: Key) -> Iterator[None]:
    lock, began = store.lock(key_tag(key)), time.monotonic()
    if not lock.acquire(min(1, request.timeout or 1)):
        request.warn(f"Waiting for another process or thread, which is compiling and holds {lock.path}")
        while not lock.acquire(0.1):
            if EXITING.is_set():
                raise SystemExit
            if time.monotonic() - began > (request.timeout or math.inf):
                raise UserError(
                    f"Another process or thread is compiling this model, and the wait passed `timeout` "
                    f"{request.timeout:g} s. Allow it longer, or end that process if it is stuck."
                )
    try:
        store.refresh()
        yield
    finally:
        lock.release()


def build_and_load(lookup: Lookup, store: Store, key: Key, inputs: Inputs) -> Program:
    request, source = lookup.request, lookup.source
    version = version_tag(key.model, key.data)
    with building_alone(request, store, key):
        if program := lookup.load_stored(inputs.shapes):  # whoever held the lock may have built it
            return program
        if not has_room(store.folder, 3 * source.size):
            evict(store, source.path, version, request.max_bytes, earlier=0)
        entry = build_from_seeds(lookup, store, key, inputs)
        if not (program := lookup.load(store, entry)):
            raise Uncacheable(f"a new entry cannot be used, since {store.rejected[entry.folder]}")
        for folder in [folder for folder in list(store.rejected) if key_tag(key) in folder.name]:
            remove_entry(folder)
        for failure in lookup.failures():
            remove_entry(failure.folder)
        evict(store, source.path, version, request.max_bytes)
    return program


def build_from_seeds(lookup: Lookup, store: Store, key: Key, inputs: Inputs) -> Entry:
    """An earlier release may have stored the program."""
    request, source = lookup.request, lookup.source
    verifier = source.use(lambda file: Verifier.of(lookup.setup, source.model, file, request.dims, inputs))
    if seeds := old_seeds(lookup.store, key, lookup.setup):
        request.log(
            logging.INFO, f"hit: {next(iter(seeds.files.values())).path.parent}, which is checked and stored anew"
        )
        try:
            entry, built = build_entry(request, store, source, lookup.manifest(key), verifier, seeds.files)
        except (CompileFailed, Uncacheable) as error:
            if request.only_if_cached:
                raise not_cached(request, f"its stored program is unfit: {error}") from None
        else:
            lookup.compiles += built.compiled
            if store is lookup.store and not built.compiled:
                seeds.retire(entry, built.placed.partitions)
            return entry
    shapes = f"; compiling for the inputs {describe_shapes(key.shapes)}" if key.shapes else ""
    request.log(logging.INFO, f"miss: {lookup.store.explain_miss(key, source.path)}{shapes}")
    lookup.compiles += 1
    return build_entry(request, store, source, lookup.manifest(key), verifier, {})[0]


def remember_failure(lookup: Lookup, shapes: Shapes, error: CompileFailed) -> None:
    store_note(lookup, replace(lookup.manifest(lookup.failure_key(shapes)), failure=str(error)))


def store_note(lookup: Lookup, manifest: Manifest) -> None:
    """An entry that is only a manifest. It replaces any other of its key."""
    with suppress(OSError), lookup.store.temporary() as work:
        for earlier in lookup.store.find(manifest.key):
            remove_entry(earlier.folder)
        (work / "entry").mkdir()
        lookup.store.publish(work / "entry", manifest, lookup.source.files.values())


def obtain_proof(lookup: Lookup, dimension: Dimension, feed: Feed) -> Proof:
    """Raises UserError if the padding is refused."""
    request, source = lookup.request, lookup.source

    def prove(file: ModelFile) -> Proof | Failure:
        call = partial(Prover(source.model, file, request.setup(Provider(CPU)), request.dims, feed).prove, dimension)
        try:
            return children_for(request).call_in_child(call, "Checking the padding")
        except NoChild:
            return call_here(call)

    if not (proof := lookup.stored_proof(dimension)):
        if isinstance(outcome := source.use(prove), Failure):
            raise UserError(f"Padding '{dimension.name}' could not be checked: {outcome.text}. Leave it out of `pad`.")
        proof = outcome
        if proof.is_final:
            lookup.proofs[dimension.name] = proof
            key = lookup.proof_key(dimension)
            store_note(lookup, Manifest(key, source.path, cut_axes=proof.cut_axes, failure=proof.refusal))
    if proof.refusal:
        raise UserError(proof.refusal)
    return proof


def open_uncached(lookup: Lookup, file: ModelFile, inputs: Inputs) -> Program:
    """It compiles in this process, and is compared with the CPU here too."""
    request, setup = lookup.request, lookup.setup
    verifier = Verifier.of(setup, lookup.source.model, file, request.dims, inputs)
    try:
        session = open_in(None, None, setup, file, request.dims)
        verified = Verified()
        if setup.traits != CPU and not (placed := placement(session, setup.traits)).all_on_cpu:
            verifier.require_fit(placed)
            verified = verifier.verify(session)
    except Exception as error:  # the provider's errors have no common base
        if isinstance(error, UserError) or (inputs.feed and isinstance(error, CALLERS_MISTAKES)):
            raise
        why = next(iter(verifier.unfit.reasons.values()), None) or advise(error, argument_names=request.argument_names)
        raise UserError(f"The model {describe_model(request.model)} fails, even with no cache: {why}") from error
    if verified.doubt:
        request.warn(f"Not fully checked: {verified.doubt}")
    lookup.compiles += 1
    return Program(session, lookup.source.size, verified.scalars, takes_turns=setup.traits.is_migraphx)
