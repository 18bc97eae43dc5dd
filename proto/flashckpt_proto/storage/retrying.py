"""Retries a request while its failure may pass, and reports a failure without the library's own words.

Those can quote a key, a token, a signed URL or a proxy's password. Only a status and a code are passed on.
"""

import errno
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from flashckpt_proto.storage.objects import UploadLostError

Result = TypeVar("Result")
_FIRST_CONTACT = 10.0
_PAUSE = (0.05, 5.0)
_LEAST_TRIES = 3
_PASSING_STATUSES = (408, 409, 429, 500, 502, 503, 504)
_PASSING_CODES = {"RequestTimeout", "SlowDown", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch"}
_PASSING_CLASSES = re.compile(r"Connect|Timeout|HTTPClient|Incomplete|Payload|Proxy|ResponseParser|Retryable")
_REFUSED_CODES = {"ExpiredToken", "InvalidToken", "PartialCredentialsError"}
# botocore raises these when it finds no credentials, as it does while a metadata service is throttled.
_FAILED_LOOKUPS = {"NoCredentialsError", "CredentialRetrievalError", "MetadataRetrievalError"}
_STATUSES = {
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    412: errno.EEXIST,
    416: errno.ERANGE,
    501: errno.EOPNOTSUPP,
}
_CLASSES: dict[type, int] = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
}
_WORDS = {
    errno.EACCES: "the store does not grant this to the job's credentials",
    errno.ENOENT: "the store does not have it",
    errno.EEXIST: "it exists",
    errno.EAGAIN: "the store is out of reach or out of order",
    errno.EOPNOTSUPP: "the store does not implement this request",
}


class Failure(NamedTuple):
    """A library's error, reduced to an errno and a code that holds no secret."""

    number: int
    code: str

    @property
    def lacks_credentials(self) -> bool:
        return self.code in _FAILED_LOOKUPS

    @property
    def may_pass(self) -> bool:
        return self.number == errno.EAGAIN or self.lacks_credentials

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Classifies an error by the HTTP status among its causes, or else by its class."""
        causes = list(_causes(error))
        for cause in causes:
            if answer := _answer(cause):
                status, code = answer
                if code in _PASSING_CODES or status in _PASSING_STATUSES:
                    return cls(errno.EAGAIN, code)
                return cls(errno.EACCES if code in _REFUSED_CODES else _STATUSES.get(status, errno.EIO), code)
        name = type(error).__name__
        is_forbidden = str(error).startswith("Forbidden")  # how gcsfs tells a 403
        if name in _REFUSED_CODES or name in _FAILED_LOOKUPS or is_forbidden:
            return cls(errno.EACCES, name)
        if type(error) in _CLASSES:
            return cls(_CLASSES[type(error)], name)
        passing = any(_PASSING_CLASSES.search(kind.__name__) for c in causes for kind in type(c).__mro__)
        return cls(errno.EAGAIN if passing else errno.EIO, name)

    def error(self) -> OSError:
        if self.code == "NoSuchUpload":
            return UploadLostError(errno.EIO, "the store has lost the upload")
        if self.lacks_credentials:
            return OSError(self.number, f"no credentials were found under the job's settings ({self.code})")
        return OSError(self.number, f"{_WORDS.get(self.number, 'the request failed')} ({self.code})")


class Retries:
    """Retries one store's requests with a growing pause, for `patience` seconds.

    All requests share one clock, so that cleaning up after an outage does not wait it out once more. Unless
    it is `proven`, a store that has never answered gets less time, because its address is probably wrong.
    """

    def __init__(self, patience: float, *, proven: bool) -> None:
        self.given_up = threading.Event()
        self._patience, self._proven = patience, proven
        self._outage: tuple[float, float] | None = None  # its first and its last failure

    def call(self, request: Callable[[], Result]) -> Result:
        """Returns `request()`, or raises an OSError once it has failed for good."""
        tries, first_failure = 0, None
        while True:
            try:
                result = request()
            except Exception as error:
                failure = Failure.of(error)
            else:
                self._outage, self._proven = None, True
                return result
            # Outside the handler, so that the library's error is not even this one's context.
            if not failure.may_pass:
                self._outage = None
                raise failure.error()
            tries, first_failure = tries + 1, first_failure or time.monotonic()
            patience = self._patience if self._proven else min(self._patience, _FIRST_CONTACT)
            left = min(first_failure, self._outage_start()) + patience - time.monotonic()
            pause = min(_PAUSE[0] * 2 ** min(tries, 10), _PAUSE[1]) * random.SystemRandom().uniform(0.5, 1)
            if (left <= 0 and tries >= _LEAST_TRIES) or self.given_up.wait(min(pause, max(left, _PAUSE[0]))):
                raise failure.error()

    def _outage_start(self) -> float:
        now, outage = time.monotonic(), self._outage
        start = outage[0] if outage and now - outage[1] < max(self._patience, _PAUSE[1]) else now
        self._outage = (start, now)
        return start


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _answer(error: BaseException) -> tuple[int, str] | None:
    """Returns the HTTP status and error code, if the error has them as botocore or gcsfs keep them."""
    response, status = getattr(error, "response", None), getattr(error, "code", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = str(response.get("Error", {}).get("Code"))
        known = code in _PASSING_CODES or re.fullmatch(r"(?:[A-Z][a-z]{1,20}){1,8}", code)
        return status, code if known else f"HTTP {status}"
    return (status, f"HTTP {status}") if type(status) is int else None
