"""Refuses a warm start whose rules would not do what they say."""

from collections.abc import Collection, Iterator, Mapping

import torch

from flashckpt.adapters.live_state import LiveState
from flashckpt.restore.match.warm_start import WarmStart
from flashckpt_proto.formats.tree import KeyPath, dotted


def problems(
    live: LiveState, rules: WarmStart, skipped: Collection[str], has_cast: bool
) -> Iterator[tuple[KeyPath, str]]:
    """Yields the paths and the reasons. The rules reach a module's weights, and not their optimizer state."""
    filled = [each for each in live.adapters.values() if not rules.patterns_for(dotted(each.path))]
    changes_weights = has_cast or callable(rules.rename)
    new_names = rules.rename.values() if isinstance(rules.rename, Mapping) else ()
    for module in (each for each in filled if isinstance(each.value, torch.nn.Module)):
        paths = {
            (*module.path, key): value
            for key, value in module.template.items()
            if isinstance(value, torch.Tensor)
        }
        restored = {id(value): path for path, value in paths.items() if dotted(path) not in skipped}
        for path, value in paths.items():
            if dotted(path) in skipped:
                changes_weights |= value.requires_grad
                if twin := restored.get(id(value)):
                    yield path, f"is skipped, and is tied to {dotted(twin)}. Skip both or neither"
        changes_weights |= any(name.startswith(f"{dotted(module.path)}.") for name in new_names)
    for each in filled if changes_weights else ():
        if isinstance(each.value, torch.optim.Optimizer):
            yield each.path, "would keep the state of weights that are skipped, renamed or cast. Skip it too"
