"""Kept until its last user has moved to `flashckpt_proto.catalog`."""

from flashckpt_proto.catalog import name_in_run as save_folder

__all__ = ["save_folder"]
