"""Names the models, optimizers and other objects of which a framework may have several."""

from collections.abc import Iterable
from typing import Any


def numbered_keys(name: str, values: Iterable[Any]) -> dict[str, Any]:
    """Returns the values under the keys `name`, `name_1`, `name_2` and so on."""
    return {f"{name}_{number}" if number else name: value for number, value in enumerate(values)}
