"""The private name of OmegaConf, whose configs are often a part of a training's state."""

from typing import Any


def has_parent(config: Any) -> bool:
    """Returns whether the config is a node inside a larger one."""
    return config._get_parent() is not None
