"""A few sessions that stay loaded. The provider holds one program in each, and each runs one call at a time."""

import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field

from mxr_cache.cache.shapes import Lease
from mxr_cache.cache.shelves import Loader, NoShelf, Shelf

RESIDENT, RESIDENT_BYTES = 4, 10**9  # unless the caller gives a count


@dataclass(eq=False)
class Seat:
    shape: Hashable = None
    loader: Loader | None = None
    shelf: Shelf | NoShelf | None = None  # which opened the loader
    lease: Lease = field(default_factory=Lease)
    size: int = 0
    busy: bool = False

    def hold(self, lease: Lease) -> None:
        self.lease.release()
        self.lease = lease


class Pool:
    def __init__(self, resident: int | None, first: Seat) -> None:
        self.most = resident or RESIDENT
        self.most_bytes = math.inf if resident else RESIDENT_BYTES
        self.seats = [first]  # the least recently used first
        self.changed = threading.Condition()

    def claim(self, shape: Hashable) -> Seat | None:
        """The seat that has this shape loaded, once it is free."""
        with self.changed:
            while seat := next((seat for seat in self.seats if seat.shape == shape), None):
                if not seat.busy:
                    seat.busy = True
                    return seat
                self.changed.wait()
        return None

    def assign(self, shape: Hashable, size: int, reuse: bool = False) -> Seat:
        """A seat for this shape: its own, or a new one if there is room, or else the least recently used.

        With `reuse`, never a new one while there is another.
        """
        with self.changed:
            while not (seat := self.claim(shape)):
                idle = [seat for seat in self.seats if not seat.busy]
                seat = next((seat for seat in idle if seat.shape is None), None)
                if not seat and self.has_room(size) and not (reuse and self.seats):
                    self.seats.append(seat := Seat())
                if seat := seat or next(iter(idle), None):
                    seat.shape, seat.size, seat.busy = shape, size, True
                    for other in idle:
                        if other is not seat and sum(seat.size for seat in self.seats) > self.most_bytes:
                            self.drop(other)
                    break
                self.changed.wait()
            return seat

    def has_room(self, size: int) -> bool:
        taken = sum(seat.size for seat in self.seats)
        return not self.seats or (len(self.seats) < self.most and taken + size <= self.most_bytes)

    def release(self, seat: Seat) -> None:
        with self.changed:
            seat.busy = False
            self.seats.remove(seat)
            self.seats.append(seat)
            self.changed.notify_all()

    def drop(self, seat: Seat) -> None:
        with self.changed:
            self.seats.remove(seat)
            seat.loader = None  # an error's traceback may hold the seat for long
            seat.hold(Lease())
            self.changed.notify_all()

    def close(self) -> None:
        for seat in list(self.seats):
            seat.hold(Lease())
