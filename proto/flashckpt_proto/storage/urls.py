"""Tells which locations are in an object store, and gives each of those one spelling."""

import re
from urllib.parse import unquote

from flashckpt_proto.errors import UsageError

SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "msc": "msc"}
# pathlib turns `s3://bucket` into `s3:/bucket`, which nobody means as a local folder.
_URL = re.compile(rf"\s*(?:([a-z][a-z0-9+.:-]*)://|({'|'.join(SCHEMES)}):/)(.*)", re.IGNORECASE | re.DOTALL)


def is_url(location: str) -> bool:
    """Returns whether a location that `clean` has returned is in an object store."""
    return location.partition("://")[0] in SCHEMES and "://" in location


def clean(text: str) -> str:
    """Returns a URL in its one spelling, or a path as it is.

    No message here repeats the URL, since a wrong one may hold a secret.
    """
    found = _URL.fullmatch(text)
    if not found:
        return text
    scheme, rest = (found[1] or found[2]).lower(), found[3]
    if scheme == "file" and rest.startswith("/"):
        return unquote(rest)
    if scheme not in SCHEMES:
        raise UsageError(
            f"A checkpoint folder cannot be a {scheme[:40]}:// URL. Give a path, or s3://, gs:// or msc://."
        )
    if "?" in rest or re.match(r"[^/]*@|[^/]*:.*@", rest):
        raise UsageError(
            "A checkpoint folder's URL cannot have credentials or a query in it, because logs show it. "
            "Put them in the environment."
        )
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if not parts or not re.fullmatch(r"[\w.-]+", parts[0]):
        raise UsageError(
            f"A {scheme}:// URL must start with the name of a {'profile' if scheme == 'msc' else 'bucket'}. "
            "A server's address belongs in the environment, such as in AWS_ENDPOINT_URL."
        )
    if ".." in parts or "#" in rest or not rest.isprintable():
        raise UsageError(f"A {scheme}:// URL cannot have `..`, `#` or a control character in it.")
    return f"{SCHEMES[scheme]}://{'/'.join(parts)}"
