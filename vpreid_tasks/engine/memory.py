"""Batching by cost, allocator settings, and recovery from out-of-memory errors."""

import ctypes
import gc
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from vpreid_tasks.errors import VPReIDError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # Parameters of mallopt(3).


def retain_freed_memory() -> None:
    """Make glibc reuse freed tensors' pages. Otherwise page faults take up to a fifth of a CPU's time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**27)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def batch_by_cost[Item](items: Iterable[Item], get_cost: Callable[[Item], int], max_cost: int) -> Iterator[list[Item]]:
    """Yield consecutive batches whose total cost is at most `max_cost`, or that hold a single item."""
    batch: list[Item] = []
    total_cost = 0
    for item in items:
        cost = get_cost(item)
        if batch and total_cost + cost > max_cost:
            yield batch
            batch, total_cost = [], 0
        batch.append(item)
        total_cost += cost
    if batch:
        yield batch


class AdaptiveBatchSize:
    """A batch size that halves after each out-of-memory error."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.halving_count = 0

    def run_with_retry[Item, Result](
        self, items: Sequence[Item], run: Callable[[list[Item]], Iterator[dict[int, Result]]]
    ) -> Iterator[dict[int, Result]]:
        """Yield the results of `run` by index in `items`. A retry runs only the items that have no result."""
        pending = dict(enumerate(items))
        while pending:
            indices = list(pending)
            try:
                for results in run(list(pending.values())):
                    yield {indices[index]: result for index, result in results.items()}
                    for index in results:
                        del pending[indices[index]]
                return
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.size == 1:
                    raise VPReIDError(
                        "Out of memory: a single prompt does not fit on the device. Reduce max_pixels or max_tiles, "
                        "set split_images=false, or pass device_map=auto to use several GPUs."
                    ) from error
            self.size //= 2
            self.halving_count += 1
            gc.collect()
