"""Returns freed memory to Linux at once. On other systems these functions do nothing."""

import ctypes
import mmap
import sys

from torch import Tensor

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def discard(tensor: Tensor) -> None:
    """Drop the pages of a contiguous tensor that nothing will read again.

    A loaded weight is a view of its mapped file, which stays resident until the last view has gone.
    """
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if _LIBC is not None and size > 0 and tensor.is_contiguous():
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Release the freed blocks that glibc would keep because they lie between live ones."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)  # type: ignore[union-attr]
