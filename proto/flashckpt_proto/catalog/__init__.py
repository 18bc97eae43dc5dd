"""The catalog tells which saves a run has on disk, which run a path belongs to, and which step a name tells.

Trainers, the agent and the command line all ask here, so they judge a folder alike. The catalog works on any
`Folder`, and does not know which storage back end holds the bytes. Only the two claims, `marks`,
`removal` and `attached_files` write.
"""

from flashckpt_proto.catalog.attempts import claim_attempt, newest_attempt
from flashckpt_proto.catalog.listing import (
    REQUESTS_AT_ONCE,
    RunFolders,
    State,
    StoredSave,
    examine,
    list_run,
)
from flashckpt_proto.catalog.newest import LostSave, NewestSaves, newest_committed, newest_manifest
from flashckpt_proto.catalog.ownership import newest_owner
from flashckpt_proto.catalog.paths import SavePath, is_run, locate, name_in_run, split, split_by_name
from flashckpt_proto.catalog.step_names import is_numbered, step_in

__all__ = [
    "REQUESTS_AT_ONCE",
    "LostSave",
    "NewestSaves",
    "RunFolders",
    "SavePath",
    "State",
    "StoredSave",
    "claim_attempt",
    "examine",
    "is_numbered",
    "is_run",
    "list_run",
    "locate",
    "name_in_run",
    "newest_attempt",
    "newest_committed",
    "newest_manifest",
    "newest_owner",
    "split",
    "split_by_name",
    "step_in",
]
