"""The programs of one model that stay loaded, and which shapes deserve a place among them."""

import itertools
from collections import Counter

from mxr_cache.graph.feeds import ShapeKey
from mxr_cache.session.program import Program

RESIDENT, RESIDENT_BYTES = 16, 10**9  # the default: up to so many programs, while they are no larger together
FORGET_AFTER = 4096  # runs. Then every count is halved, so that the resident shapes can follow a change in the inputs


class Resident:
    def __init__(self, limit: int | None, least: int, model_size: int, by_uses: bool) -> None:
        """With `by_uses` the most used programs stay, and else the most recently used."""
        self.given_limit, self.least, self.model_size, self.by_uses = limit, least, model_size, by_uses
        self.programs: dict[ShapeKey, Program] = {}
        self.uses: Counter[ShapeKey] = Counter()
        self.clock = itertools.count(1)

    @property
    def limit(self) -> int:
        size = max((program.size for program in list(self.programs.values())), default=self.model_size)
        return self.given_limit or max(min(RESIDENT, RESIDENT_BYTES // max(size, 1)), self.least)

    def count_use(self, key: ShapeKey) -> int:
        """Returns the time of this use, in runs."""
        self.uses[key] += 1
        if (now := next(self.clock)) % FORGET_AFTER == 0:
            self.uses = Counter({key: count // 2 for key, count in list(self.uses.items()) if count > 1})
        return now

    def eviction_priority(self, resident: tuple[ShapeKey, Program]) -> int:
        """The program with the lowest makes way for a new one."""
        return self.uses[resident[0]] if self.by_uses else resident[1].last_use

    def has_place_for(self, key: ShapeKey, awaited: set[ShapeKey]) -> bool:
        """A shape takes the place of another only once it is used twice as often, so that nothing thrashes."""
        if not self.by_uses or key in self.programs or len({*self.programs, *awaited} - {key}) < self.limit:
            return True
        least = min(map(self.eviction_priority, list(self.programs.items())), default=0)
        return not awaited and self.uses[key] > 2 * least

    def admit(self, key: ShapeKey, program: Program) -> None:
        program.last_use, self.programs[key] = next(self.clock), program
        others = [pair for pair in list(self.programs.items()) if pair[0] != key]
        for other, _ in sorted(others, key=self.eviction_priority, reverse=True)[self.limit - 1 :]:
            self.programs.pop(other, None)

    def drop(self, program: Program) -> None:
        self.programs = {key: other for key, other in list(self.programs.items()) if other is not program}
