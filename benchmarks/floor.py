"""The I/O floor: `python benchmarks/floor.py OUTPUT BYTES_READ BYTES_WRITTEN FILE...`.

Reads that many bytes from the files and writes and flushes that many, on every core, and does nothing else.
"""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

TASK, BLOCK = 4 << 20, 512 << 10


def main(output, read, written, *files):
    sizes = [os.path.getsize(file) for file in files]
    share = min(1, int(read) / sum(sizes))
    tasks = [
        (file, at, int(size * share))
        for file, size in zip(files, sizes, strict=True)
        for at in range(0, int(size * share), TASK)
    ]
    writes = [(None, at, int(written)) for at in range(0, int(written), TASK)]
    mixed = sorted(
        [(i / len(kind), task) for kind in (tasks, writes) for i, task in enumerate(kind)], key=lambda pair: pair[0]
    )
    target = os.open(output, os.O_WRONLY | os.O_CREAT)
    os.truncate(target, int(written))
    buffers = threading.local()

    def work(task):
        file, at, end = task[1]
        if not hasattr(buffers, "view"):
            buffers.view = memoryview(bytearray(b"\1" * TASK))
        if file is None:
            os.pwrite(target, buffers.view[: end - at], at)
            os.posix_fadvise(target, at, TASK, os.POSIX_FADV_DONTNEED)
            if at > 8 * TASK:  # pages that are on disk by now can be reused
                os.posix_fadvise(target, at - 8 * TASK, TASK, os.POSIX_FADV_DONTNEED)
            return
        with open(file, "rb", buffering=0) as source:
            for offset in range(at, min(at + TASK, end), BLOCK):
                os.preadv(source.fileno(), [buffers.view[:BLOCK]], offset)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(work, mixed))
    os.fsync(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
