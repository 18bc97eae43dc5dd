"""The containers and scalars that the tree of a state is made of. Their subclasses do not count."""

from collections import Counter, OrderedDict, defaultdict

# Each container has the name that a stored tree gives it.
MAPPINGS: dict[type, str] = {kind: kind.__name__ for kind in (dict, OrderedDict, defaultdict, Counter)}
SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple"}
SCALARS = frozenset({type(None), bool, int, float, str, bytes})
