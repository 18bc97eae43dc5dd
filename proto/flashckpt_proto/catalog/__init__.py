"""The one catalog: which saves a run has on disk, which run a path belongs to, and which step a name tells.

Trainers, the agent and the command line all ask here, so they judge a folder alike. Nothing here writes, or
knows which storage back end holds the bytes.
"""

from flashckpt_proto.catalog.paths import SavePath, is_run, locate, name_in_run, split, split_by_name
from flashckpt_proto.catalog.step_names import is_numbered, step_in

__all__ = [
    "SavePath",
    "is_numbered",
    "is_run",
    "locate",
    "name_in_run",
    "split",
    "split_by_name",
    "step_in",
]
