"""Talks to the object stores through their fsspec libraries. The agent itself never imports this module."""

import builtins
import errno
import os
import secrets
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import fsspec
from fsspec.config import apply_config

from flashckpt_proto.errors import UsageError
from flashckpt_proto.helper_threads import in_parallel
from flashckpt_proto.sizes import show_size
from flashckpt_proto.storage import multipart
from flashckpt_proto.storage.access import Access
from flashckpt_proto.storage.objects import Reader, UploadLostError
from flashckpt_proto.storage.retrying import Failure, Result, Retries

_LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "msc": "multi-storage-client[fsspec]"}
_REQUEST = 300  # seconds. The libraries time only reads, and a server may stop taking bytes
_COMPOSED = 32  # the most objects that Google Cloud Storage joins in one request
_DELETED_TOGETHER = 1000  # the most keys that S3 deletes in one request
_DELETERS = 32
_COPIED_PART_BYTES = 256 << 20
_CONNECTIONS = 128  # for 64 small requests at once, beside the parts of eight uploads
_LONGEST_CLAIM_PAUSE = 1.0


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
        self._options = {**access.options, "use_listings_cache": False, "skip_instance_cache": True}
        self._reconnecting = threading.Lock()
        self._lacks: set[str] = set()  # the optional requests that the server has refused
        try:
            self.fs = Retries(0, proven=False).call(lambda: self._connect(self._options))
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

    def copy(self, source: str, url: str) -> None:
        self._call(lambda: self.fs.cp_file(source, url))

    def claim(self, url: str) -> bool:
        """Creates an object unless it exists, by a conditional write if the server has those."""
        if "If-None-Match" not in self._lacks:
            try:
                self._call(lambda: self.fs.pipe_file(url, b"", mode="create"))
                return True
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:
                    raise
            self._lacks.add("If-None-Match")
        return self._claim_by_token(url)

    def _claim_by_token(self, url: str) -> bool:
        """Looks for the object, writes a random token into it, and wins if it reads that token back.

        The pause lets the write of a rival who looked at the same time land first. Both win only if the
        rival looked before this write, and its own write takes until after this read.
        """
        started, token = time.monotonic(), secrets.token_hex(16).encode()
        with suppress(FileNotFoundError):
            self.size(url)
            return False
        self._call(lambda: self.fs.pipe_file(url, token, timeout=_REQUEST))
        time.sleep(min(2 * (time.monotonic() - started), _LONGEST_CLAIM_PAUSE))
        try:
            return self.get(url, 0, len(token)) == token
        except FileNotFoundError:  # another node has had it, and has removed it
            return False

    def delete(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._call(lambda: self.fs.rm_file(url))

    def delete_all(self, urls: Sequence[str]) -> None:
        in_parallel(self.delete, urls, _DELETERS)

    @abstractmethod
    def _put_large(self, url: str, size: int, read: Reader) -> None: ...

    def _call(self, request: Callable[[], Result]) -> Result:
        return self.retries.call(lambda: self._try(request))

    def _try(self, request: Callable[[], Result]) -> Result:
        """Makes a request once. A client that found no credentials never looks again, so it is replaced."""
        used = self.fs
        try:
            return request()
        except Exception as error:
            if Failure.of(error).lacks_credentials:
                with self._reconnecting:
                    if self.fs is used:
                        self.fs = self._connect(self._options)
            raise


class S3Store(FsspecStore):
    """Amazon S3 and the servers that speak its protocol."""

    def _connect(self, options: dict[str, Any]) -> Any:
        """Connects with s3fs's and botocore's own retries off, since those would multiply with ours."""
        config = {
            "retries": {"total_max_attempts": 1},
            "read_timeout": 120,
            "max_pool_connections": _CONNECTIONS,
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

    def delete_all(self, urls: Sequence[str]) -> None:
        """Deletes in batches, and then singly whatever those have left.

        So a key whose error may pass is retried, and a key whose error lasts raises it.
        """
        batches = [urls[at : at + _DELETED_TOGETHER] for at in range(0, len(urls), _DELETED_TOGETHER)]
        left = in_parallel(self._delete_batch, batches, multipart.SENDERS)
        super().delete_all([url for batch in left for url in batch])

    def _delete_batch(self, urls: Sequence[str]) -> Sequence[str]:
        """Deletes objects in one request, and returns those that it has not deleted."""
        if len(urls) == 1 or "DeleteObjects" in self._lacks:
            return urls
        bucket = urls[0].split("/")[2]
        keys = {url.split("/", 3)[3]: url for url in urls}
        try:
            asked = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
            answer = self._s3("delete_objects", Bucket=bucket, Delete=asked)
        except OSError as error:
            if error.errno == errno.EAGAIN:
                raise
            # Servers refuse in many ways: with 501, 405, 403, or 400 for want of a Content-MD5 header.
            if error.errno != errno.EACCES:  # credentials may mend
                self._lacks.add("DeleteObjects")
            return urls
        failed = [entry.get("Key") for entry in answer.get("Errors", ())]
        return [keys[key] for key in failed] if keys.keys() >= set(failed) else urls

    def copy(self, source: str, url: str) -> None:
        """Copies a large object in parts, several at once. S3 copies at most 5 GB in one request."""
        original, size = _bucket_and_key(source), self.size(source)
        if size <= _COPIED_PART_BYTES:
            self._s3("copy_object", CopySource=original, **_bucket_and_key(url))
            return
        part_bytes = max(_COPIED_PART_BYTES, -(-size // multipart.MAX_PARTS))

        def copy_part(upload: dict[str, str], start: int) -> str:
            extent = f"bytes={start}-{min(start + part_bytes, size) - 1}"
            part = {"PartNumber": start // part_bytes + 1, "CopySource": original, "CopySourceRange": extent}
            return str(self._s3("upload_part_copy", **part, **upload)["CopyPartResult"]["ETag"])

        starts = range(0, size, part_bytes)
        self._in_parts(url, lambda upload: in_parallel(partial(copy_part, upload), starts, multipart.SENDERS))

    def _put_large(self, url: str, size: int, read: Reader) -> None:
        def send_part(upload: dict[str, str], number: int, data: bytes) -> str:
            return str(self._s3("upload_part", PartNumber=number, Body=data, **upload)["ETag"])

        self._in_parts(url, lambda upload: multipart.send(size, read, partial(send_part, upload)))

    def _in_parts(self, url: str, send: Callable[[dict[str, str]], Sequence[str]]) -> None:
        """Makes an object by a multipart upload. `send` returns the ETag of each part, in order."""
        upload = _bucket_and_key(url)
        upload["UploadId"] = self._s3("create_multipart_upload", **upload)["UploadId"]
        try:
            sent = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(send(upload), 1)]
            self._s3("complete_multipart_upload", MultipartUpload={"Parts": sent}, **upload)
        except BaseException:
            with suppress(OSError):  # parts that are left behind are billed, and show in no listing
                self._s3("abort_multipart_upload", **upload)
            raise

    def _s3(self, method: str, **arguments: Any) -> Any:
        return self._call(lambda: self.fs.call_s3(method, timeout=_REQUEST, **arguments))


def _bucket_and_key(url: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), url.removeprefix("s3://").split("/", 1)))


class ComposingStore(FsspecStore):
    """Google Cloud Storage.

    It takes an upload's parts only in turn, so they go up as objects and are joined.
    """

    def _put_large(self, url: str, size: int, read: Reader) -> None:
        """Uploads the parts as temporary objects, and composes them."""
        self._refuse_zonal(url.split("/")[2])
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
            with suppress(OSError):  # after a failure, or on a server that ignores `deleteSourceObjects`
                self.delete_all(drafts)

    def _join(self, url: str, sources: builtins.list[str]) -> str:
        """Composes objects into `url`, and has the same request delete them.

        Soft delete would keep, and bill, parts that were deleted in any other way. gcsfs's `merge` cannot ask
        for this.
        """
        bucket, key = url.split("/", 3)[2:]
        body = {
            "sourceObjects": [{"name": source.split("/", 3)[3]} for source in sources],
            "destination": {"contentType": "application/octet-stream"},
            "deleteSourceObjects": True,
        }
        try:
            self._call(lambda: self.fs.call("POST", "b/{}/o/{}/compose", bucket, key, json=body))
        except FileNotFoundError:  # as when the request is repeated because its answer was lost
            raise UploadLostError(errno.EIO, "the store has lost the upload's parts") from None
        return url

    def _refuse_zonal(self, bucket: str) -> None:
        """Raises if the bucket is zonal, before any part is sent that it would refuse to compose."""
        try:
            layout = self._call(lambda: self.fs.call("GET", "b/{}/storageLayout", bucket, json_out=True))
        except OSError:  # an emulator lacks the request, and credentials for one prefix may not make it
            return
        if layout.get("locationType") == "zone":
            raise OSError(
                errno.EOPNOTSUPP,
                "a zonal bucket cannot compose an upload's parts; save to a regional or multi-region bucket",
            )


class MultiStorageStore(FsspecStore):
    """NVIDIA's Multi-Storage Client."""

    def claim(self, url: str) -> bool:
        """Claims by a token, because the client would ignore the condition of a write."""
        return self._claim_by_token(url)

    def _put_large(self, url: str, size: int, read: Reader) -> None:
        """Uploads through a temporary file, because the client would gather a stream in memory."""
        with _temporary_copy(size, read) as copy:
            client, path = self._call(lambda: self.fs.resolve_path_and_storage_client(url))
            self._call(lambda: client.upload_file(path, copy))


@contextmanager
def _temporary_copy(size: int, read: Reader) -> Iterator[str]:
    """Yields the path of a temporary file with `size` bytes from `read`."""
    with ExitStack() as cleanup:
        try:
            descriptor, path = tempfile.mkstemp(prefix="flashckpt-upload-")
            cleanup.callback(os.unlink, path)
            with open(descriptor, "wb") as file:
                for start in range(0, size, multipart.PART_BYTES):
                    file.write(read(min(multipart.PART_BYTES, size - start)))
        except ConnectionError:  # the stream has ended, which is not the folder's fault
            raise
        except OSError as error:
            raise OSError(
                errno.EIO,
                f"msc:// uploads through a temporary file, which cannot be written ({error.strerror}); "
                f"give the agent a TMPDIR with room for {show_size(size)} for each rank",
            ) from None
        yield path


STORES: dict[str, type[FsspecStore]] = {"s3": S3Store, "gs": ComposingStore, "msc": MultiStorageStore}
