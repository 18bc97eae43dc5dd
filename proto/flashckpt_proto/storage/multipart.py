"""Sends a stream as parts, several at once, with no more of it in memory than those."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from flashckpt_proto.storage.objects import Reader

Receipt = TypeVar("Receipt")
PART_BYTES = 16 << 20
SENDERS = 8
MAX_PARTS = 10_000  # of S3


def send(size: int, read: Reader, send_part: Callable[[int, bytes], Receipt]) -> list[Receipt]:
    """Calls `send_part(number, data)` for each part, counting from 1, and returns the results in order.

    It returns or raises only once no part is under way.
    """
    part_bytes = max(PART_BYTES, -(-size // MAX_PARTS))
    starts = enumerate(range(0, size, part_bytes), 1)
    receipts: dict[int, Receipt] = {}
    turn, failed = threading.Lock(), threading.Event()

    def send_one() -> bool:
        with turn:
            number, start = next(starts, (0, 0))
            if not number or failed.is_set():
                return False
            data = read(min(part_bytes, size - start))
        receipts[number] = send_part(number, data)
        return True

    def work() -> None:
        try:
            while send_one():
                pass
        except BaseException:
            failed.set()
            raise

    with ThreadPoolExecutor(SENDERS, "flashckpt-upload") as pool:
        for sender in [pool.submit(work) for _ in range(SENDERS)]:
            sender.result()
    return [receipts[number] for number in sorted(receipts)]
