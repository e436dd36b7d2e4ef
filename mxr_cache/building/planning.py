"""Which shapes to compile for a run: proving its padding, and keeping to sizes that the model can take."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from mxr_cache.building.catalog import Catalog
from mxr_cache.building.proof import Proof, Prover
from mxr_cache.building.request import Request
from mxr_cache.graph.feeds import Feed, Inputs, shapes_of
from mxr_cache.graph.model import ModelFile
from mxr_cache.graph.padding import GIVEN, Dimension, best_program, wished_shapes
from mxr_cache.provider.setup import CPU, Provider
from mxr_cache.store.entry import Manifest
from mxr_cache.store.folder import key_tag
from mxr_cache.store.key import PADDING_PROOF, Key
from mxr_cache.store.notes import store_note
from mxr_cache.store.source import Source
from mxr_cache.system.errors import UserError
from mxr_cache.system.failure import Failure
from mxr_cache.system.process import T

GOOD_ENOUGH = 4  # a stored program that is up to so many times too large spares a compile
BETTER_THAN_THE_CPU = 16  # and one that is up to so many times too large serves until that compile is done
LARGEST = "largest"  # in a stored proof's key, the shape that says up to which size it holds


class Planner:
    def __init__(self, request: Request, source: Source) -> None:
        self.request, self.source = request, source
        self.proofs: dict[Dimension, Proof] = {}

    def key(self, dimension: Dimension, largest: int) -> Key:
        subject = {"padded": list(map(list, dimension.places)), "as": dimension.kind, "dimensions": self.request.dims}
        return Key(self.source.checksum, self.source.data, subject, {LARGEST: [largest]}, PADDING_PROOF)

    def proof(self, dimension: Dimension) -> Proof | None:
        """If this or an earlier start has made it."""
        if dimension not in self.proofs and (stored := list(self.stored_proofs(dimension))):
            self.proofs[dimension] = max(stored, key=lambda proof: (bool(proof.refusal), proof.largest))
        return self.proofs.get(dimension)

    def stored_proofs(self, dimension: Dimension) -> Iterator[Proof]:
        store, key = self.source.store, self.key(dimension, 0)
        for entry in store.entries(store.names(key_tag(key)[:-4])):  # which leaves out the shapes
            note = entry.manifest
            if LARGEST in note.key.shapes and replace(note.key, shapes=key.shapes) == key:
                entry.mark_used()
                yield Proof(note.cut_axes, note.failure, largest=note.key.shapes[LARGEST][0])

    def proved(self, dimensions: Iterable[Dimension]) -> list[Dimension]:
        """Each limited to the sizes that its proof covers."""
        return [d._replace(largest=proof.largest) for d in dimensions if (proof := self.proof(d)) and not proof.refusal]

    def still_open(self, dimensions: Iterable[Dimension]) -> list[Dimension]:
        """Less the automatic ones that have failed their proof."""
        return [d for d in dimensions if d.kind == GIVEN or not (proof := self.proof(d)) or not proof.refusal]

    def prove(self, feed: Feed, dimensions: Iterable[Dimension]) -> None:
        """Those that may be padded for this run. Raises UserError if one that `pad` names is refused."""
        for dimension in dimensions:
            if (dimension.size_for(shapes_of(feed)) or 1) == 1:
                continue
            if not (proof := self.proof(dimension)):
                self.accept(dimension, self.in_child(feed, partial(Prover.prove, dimension=dimension)))
            elif proof.refusal and dimension.kind == GIVEN:
                raise UserError(proof.refusal)

    def accept(self, dimension: Dimension, proof: Proof) -> None:
        """Keep a new proof. Raises UserError if it refuses a dimension that `pad` names."""
        if proof.is_final or dimension.kind != GIVEN:
            self.proofs[dimension] = proof
            key = self.key(dimension, proof.largest)
            store_note(self.source, Manifest(key, self.source.path, cut_axes=proof.cut_axes, failure=proof.refusal))
        if proof.refusal and dimension.kind == GIVEN:
            raise UserError(proof.refusal)
        if proof.refusal:
            self.request.log(logging.INFO, f"'{dimension.name}' is left unpadded. {proof.refusal}")

    def inputs_to_compile(self, catalog: Catalog, feed: Feed, dimensions: list[Dimension]) -> Inputs:
        """Padded to a stored program's shapes, or else to the wished ones as far as the model can take them."""
        shapes, padded = shapes_of(feed), feed
        proved = [dimension for dimension in dimensions if self.proved([dimension])]
        stored = best_program(catalog.stored_shapes() + catalog.old_shapes(), shapes, proved, GOOD_ENOUGH)
        wished = stored or wished_shapes(feed, proved)
        for dimension in () if catalog.has_old_program(shapes) else proved:
            if (size := dimension.length(wished)) and size != dimension.length(shapes):
                if dimension.kind != GIVEN and not stored:
                    cut_axes = self.proofs[dimension].cut_axes
                    size = self.in_child(
                        padded, partial(Prover.largest_size, dimension=dimension, axes=cut_axes, wished=size)
                    )
                if size != dimension.length(shapes) and not self.holds_at(feed, dimension, size):
                    return self.inputs_to_compile(catalog, feed, [other for other in proved if other != dimension])
                padded = dimension.resized(padded, size)
        return Inputs.copy_of(padded)

    def holds_at(self, feed: Feed, dimension: Dimension, size: int) -> bool:
        """Whether the proof covers this size, to which it is extended if need be."""
        if size > (proof := self.proofs[dimension]).largest:
            extended = self.in_child(feed, partial(Prover.extend, dimension=dimension, proof=proof, size=size))
            self.accept(dimension, extended._replace(cut_axes=proof.cut_axes))  # another thread may be about to cut
        return not self.proofs[dimension].refusal

    def in_child(self, feed: Feed, method: Callable[[Prover], T]) -> T:
        def call(file: ModelFile) -> T | Failure:
            prover = Prover(self.source.model, file, self.request.setup(Provider(CPU)), self.request.dims, feed)
            return self.request.children().call(partial(method, prover), "Checking the padding")

        if isinstance(result := self.source.use(call), Failure):
            raise type(result.as_error())(
                f"The padding could not be checked: {result.text}. Turn it off with pad={{}}."
            )
        return result
