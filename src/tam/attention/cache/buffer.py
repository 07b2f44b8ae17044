"""Keys and values that grow at the end and leave at the front, with few copies."""

import torch
from torch import Tensor

SLACK = 32  # spare room is this many keys, or one key in this many


class Buffer:
    """Its tensors are (B, …, N, W). Views of them stay true until the buffer is cut at the end."""

    def __init__(self, like: Tensor, sides: int = 2) -> None:
        self._both = like.new_empty(sides, *like.shape[:-2], 0, like.shape[-1])
        self._start = self._stop = 0

    def __len__(self) -> int:
        return self._stop - self._start

    @property
    def held(self) -> Tensor:
        """The keys and the values, stacked."""
        return self._both[..., self._start : self._stop, :]

    @property
    def nbytes(self) -> int:
        return self._both.nbytes

    def append(self, *sides: Tensor) -> None:
        count = sides[0].shape[-2]
        read_only = self._both.is_inference() and not torch.is_inference_mode_enabled()
        if self._stop + count > self._both.shape[-2] or read_only:
            self._move(room=count)
        for side, new in zip(self._both, sides, strict=True):
            side[..., self._stop : self._stop + count, :] = new
        self._stop += count

    def keep_last(self, count: int) -> None:
        self._start = max(self._start, self._stop - count)
        if self._both.shape[-2] > len(self) + 2 * _slack(len(self)):
            self._move(room=0)

    def cut_last(self, count: int) -> None:
        self._stop -= count

    def select(self, rows: Tensor) -> None:
        self._both = self._both[:, rows.to(self._both.device)]

    def _move(self, room: int) -> None:
        held, needed = self.held, len(self) + room
        self._both = held.new_empty(*held.shape[:-2], needed + _slack(needed), held.shape[-1])
        self._start, self._stop = 0, len(self)
        self.held.copy_(held)


def _slack(count: int) -> int:
    return max(SLACK, count // SLACK)
