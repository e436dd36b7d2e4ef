"""What an entry is for: all that shapes its program, and no more."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

PROGRAM, MODEL_COPY, FAILURE, PADDING_PROOF = "program", "model copy", "failure", "padding proof"


@dataclass(frozen=True)
class Key:
    """Every value is as JSON would give it back."""

    model: str  # the checksum of the file's name and bytes
    data: dict[str, str]  # the checksum of each external-data file
    setup: dict[str, Any] = field(default_factory=dict)  # see describe_setup()
    shapes: dict[str, list[int]] = field(default_factory=dict)  # empty where one program serves them all
    kind: str = PROGRAM

    def differences(self, other: "Key") -> Iterator[str]:
        if self.model != other.model:
            yield "the model's weights or graph"
        if self.data != other.data:
            yield "the weights in its external data"
        for part, value in self.setup.items():
            earlier = other.setup.get(part)
            if value != earlier and isinstance(value, dict) and isinstance(earlier, dict):
                names = [name for name in value | earlier if value.get(name) != earlier.get(name)]
                yield f"the {part} ({', '.join(names)})"
            elif value != earlier:
                yield f"the {part} (it was {earlier})"
        if self.shapes and self.shapes != other.shapes:
            yield "the input shapes"
