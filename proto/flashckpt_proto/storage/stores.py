"""Talks to the object stores through their fsspec libraries. The agent itself never imports this module."""

import builtins
import errno
import os
import secrets
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import fsspec
from fsspec.config import apply_config

from flashckpt_proto.errors import UsageError
from flashckpt_proto.storage import multipart
from flashckpt_proto.storage.access import Access
from flashckpt_proto.storage.objects import Reader
from flashckpt_proto.storage.retrying import Result, Retries

_LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "msc": "multi-storage-client[fsspec]"}
_REQUEST = 300  # seconds. The libraries time only reads, and a server may stop taking bytes
_COMPOSED = 32  # the most objects that Google Cloud Storage joins in one request


def own_store(url: str) -> "FsspecStore":
    """Returns the store of `url`, under this process's settings as they are now."""
    scheme = url.partition("://")[0]
    access = Access.of_this_process(apply_config(file_system(scheme), {}))
    return _cached(scheme, access.encode(), os.getpid())  # a client does not survive a fork


@lru_cache(maxsize=8)
def _cached(scheme: str, access: str, pid: int) -> "FsspecStore":
    return STORES[scheme](scheme, Access.decode(access), proven=False)


def file_system(scheme: str) -> Any:
    try:
        return fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError):
        raise UsageError(f"{scheme}:// needs a library. Run: pip install '{_LIBRARIES[scheme]}'") from None


class FsspecStore(ABC):
    """The `Store` methods that all fsspec libraries do alike. A subclass adds the upload of large objects."""

    def __init__(self, scheme: str, access: Access, *, proven: bool) -> None:
        self.access = access.encode()
        self.retries = Retries(access.patience, proven=proven)
        self._class = file_system(scheme)
        # Another node's files must show in the next listing.
        options = {**access.options, "use_listings_cache": False, "skip_instance_cache": True}
        try:
            self.fs = Retries(0, proven=False).call(lambda: self._connect(options))
        except OSError as error:
            raise UsageError(
                f"Cannot set up {scheme}:// with the job's settings: {error.strerror}."
            ) from None

    def _connect(self, options: dict[str, Any]) -> Any:
        return self._class(**options)

    def list(self, url: str) -> builtins.list[str]:
        prefix = url.partition("://")[2] + "/"
        try:
            found = self._call(lambda: self.fs.ls(url, detail=False))
        except FileNotFoundError:
            return []
        names = (path[len(prefix) :].rstrip("/") for path in found if path.startswith(prefix))
        return [name for name in names if name]

    def size(self, url: str) -> int:
        info = self._call(lambda: self.fs.info(url))
        if info["type"] != "file":
            raise FileNotFoundError(errno.ENOENT, "it is a folder")
        return int(info["size"])

    def get(self, url: str, start: int, end: int) -> bytes:
        try:
            return bytes(self._call(lambda: self.fs.cat_file(url, start=start, end=end)))
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
        return b""

    def put(self, url: str, size: int, read: Reader) -> None:
        if size > multipart.PART_BYTES:
            return self._put_large(url, size, read)
        data = read(size)
        self._call(lambda: self.fs.pipe_file(url, data, timeout=_REQUEST))

    def claim(self, url: str) -> bool:
        try:
            self._call(lambda: self.fs.pipe_file(url, b"", mode="create"))
        except FileExistsError:
            return False
        return True

    def delete(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda: self.fs.rm_file(url))

    @abstractmethod
    def _put_large(self, url: str, size: int, read: Reader) -> None: ...

    def _call(self, request: Callable[[], Result]) -> Result:
        return self.retries.call(request)


class S3Store(FsspecStore):
    """Amazon S3 and the servers that speak its protocol."""

    def _connect(self, options: dict[str, Any]) -> Any:
        """Connects with s3fs's and botocore's own retries off, since those would multiply with ours."""
        config = {
            "retries": {"total_max_attempts": 1},
            "read_timeout": 120,
            "max_pool_connections": 4 * multipart.SENDERS,
        }
        fs = self._class(**options | {"config_kwargs": config | options.get("config_kwargs", {})})
        fs.retries = 1
        return fs

    def list(self, url: str) -> builtins.list[str]:
        """Lists by S3's own call, because s3fs lists the folder above too whenever this one is empty."""
        bucket, _, prefix = f"{url}/".removeprefix("s3://").partition("/")
        keys: dict[str, None] = {}
        asked = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", **self.fs.req_kw}
        while True:
            page = self._s3("list_objects_v2", **asked)
            keys |= dict.fromkeys(entry["Key"] for entry in page.get("Contents", ()))
            keys |= dict.fromkeys(entry["Prefix"][:-1] for entry in page.get("CommonPrefixes", ()))
            if not page.get("IsTruncated"):
                return [key[len(prefix) :] for key in keys if len(key) > len(prefix)]
            asked["ContinuationToken"] = page["NextContinuationToken"]

    def _put_large(self, url: str, size: int, read: Reader) -> None:
        upload = dict(zip(("Bucket", "Key"), url.removeprefix("s3://").split("/", 1)))
        upload["UploadId"] = self._s3("create_multipart_upload", **upload)["UploadId"]

        def send_part(number: int, data: bytes) -> dict[str, Any]:
            answer = self._s3("upload_part", PartNumber=number, Body=data, **upload)
            return {"PartNumber": number, "ETag": answer["ETag"]}

        try:
            sent = multipart.send(size, read, send_part)
            self._s3("complete_multipart_upload", MultipartUpload={"Parts": sent}, **upload)
        except BaseException:
            with suppress(OSError):  # parts that are left behind are billed, and show in no listing
                self._s3("abort_multipart_upload", **upload)
            raise

    def _s3(self, method: str, **arguments: Any) -> Any:
        return self._call(lambda: self.fs.call_s3(method, timeout=_REQUEST, **arguments))


class ComposingStore(FsspecStore):
    """Google Cloud Storage.

    It takes an upload's parts only in turn, so they go up as objects and are joined.
    """

    def _put_large(self, url: str, size: int, read: Reader) -> None:
        """Uploads the parts as temporary objects, composes them, and deletes them."""
        token, drafts = secrets.token_hex(6), []

        def draft(number: int) -> str:
            drafts.append(name := f"{url}.tmp-{token}_{number}")  # retention knows such names
            return name

        def send_part(number: int, data: bytes) -> str:
            name = draft(number)
            self._call(lambda: self.fs.pipe_file(name, data, timeout=_REQUEST))
            return name

        try:
            level = multipart.send(size, read, send_part)
            while len(level) > _COMPOSED:
                groups = [level[at : at + _COMPOSED] for at in range(0, len(level), _COMPOSED)]
                level = [self._join(draft(len(drafts) + 1), group) for group in groups]
            self._join(url, level)
        finally:
            with suppress(OSError):
                for name in drafts:
                    self.delete(name)

    def _join(self, url: str, sources: builtins.list[str]) -> str:
        self._call(lambda: self.fs.merge(url, [source.partition("://")[2] for source in sources]))
        return url


class MultiStorageStore(FsspecStore):
    """NVIDIA's Multi-Storage Client."""

    def claim(self, url: str) -> bool:
        """Creates an empty object. With no conditional write here, two jobs in one instant may both win."""
        with suppress(FileNotFoundError):
            self.size(url)
            return False
        return super().claim(url)

    def _put_large(self, url: str, size: int, read: Reader) -> None:
        """Uploads through a temporary file, because the client would gather a stream in memory."""
        with tempfile.NamedTemporaryFile(prefix="flashckpt-upload-") as file:
            for start in range(0, size, multipart.PART_BYTES):
                file.write(read(min(multipart.PART_BYTES, size - start)))
            file.flush()
            client, path = self._call(lambda: self.fs.resolve_path_and_storage_client(url))
            self._call(lambda: client.upload_file(path, file.name))


STORES: dict[str, type[FsspecStore]] = {"s3": S3Store, "gs": ComposingStore, "msc": MultiStorageStore}
