"""Global memory that remembers who touched each 32-bit word."""

import numpy as np

_UNMAPPED, _STALE, _WRITTEN = range(3)
_GAP = 1 << 16  # bytes between blocks, so that an overrun meets no neighbour
BASE = 0x7F00_0000_0000  # an address cut to 32 bits is then wrong


class KernelFault(AssertionError):
    """A kernel did something whose outcome on a GPU is undefined."""


class Memory:
    """A visitor is (program, barriers that it has passed, thread) as one int64, and 0 is none."""

    def __init__(self, size: int) -> None:
        self.bytes = np.zeros(size, np.uint8)  # the system lends pages only as they are touched
        self._state = np.zeros(size // 4, np.uint8)
        self._writer, self._reader = np.zeros((2, size // 4), np.int64)
        self._end, self._first_program = _GAP, 1

    def allocate(self, size: int) -> int:
        start, self._end = self._end, (self._end + size + _GAP) // 256 * 256
        if self._end > len(self.bytes):
            raise MemoryError("The emulator's memory is full.")
        self._state[start // 4 : (start + size + 3) // 4] = _STALE
        return BASE + start

    def upload(self, address: int, values: np.ndarray) -> None:
        start = address - BASE
        self.bytes[start : start + values.nbytes] = values.reshape(-1).view(np.uint8)
        self._state[start // 4 : (start + values.nbytes + 3) // 4] = _WRITTEN

    def download(self, address: int, size: int) -> np.ndarray:
        """What was never written comes back with every bit set, which is NaN or -1."""
        start = address - BASE
        stale = (self._state[start // 4 : (start + size + 3) // 4] != _WRITTEN).repeat(4)[:size]
        return np.where(stale, np.uint8(0xFF), self.bytes[start : start + size])

    def visitors(self, program: np.ndarray, barriers: np.ndarray, thread: np.ndarray) -> np.ndarray:
        return (self._first_program + program.astype(np.int64)) << 32 | barriers.astype(np.int64) << 10 | thread

    def end_launch(self, programs: int) -> None:
        self._first_program += programs

    def load(self, addresses: np.ndarray, dtype: np.dtype, visitors: np.ndarray) -> np.ndarray:
        offsets = self._offsets(addresses, dtype)
        words = offsets >> 2
        if (self._state[words] != _WRITTEN).any():
            raise KernelFault("read of memory that was never written")
        self._check_order(self._writer[words], visitors, "read after write")
        self._reader[words] = visitors
        return self.bytes.view(dtype)[offsets // dtype.itemsize]

    def store(self, addresses: np.ndarray, values: np.ndarray, visitors: np.ndarray, exclusive: bool) -> None:
        """If `exclusive`, two threads may not leave different values in one place."""
        offsets, cells = self._offsets(addresses, values.dtype), self.bytes.view(values.dtype)
        words, at = offsets >> 2, offsets // values.itemsize
        self._check_order(self._reader[words], visitors, "write after read")
        if exclusive:
            changed = cells[at] != values
            self._check_order(self._writer[words][changed], visitors[changed], "write after write")
        cells[at] = values
        if exclusive and (cells[at] != values).any():
            raise KernelFault("race: write beside write")
        for word in range(values.itemsize // 4):
            self._state[words + word], self._writer[words + word] = _WRITTEN, visitors

    def _offsets(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        offsets = addresses.view(np.int64) - BASE
        if ((offsets < 0) | (offsets >= len(self.bytes))).any() or (self._state[offsets >> 2] == _UNMAPPED).any():
            raise KernelFault("access out of bounds")
        if (offsets & (dtype.itemsize - 1)).any():
            raise KernelFault("misaligned access")
        return offsets

    def _check_order(self, earlier: np.ndarray, now: np.ndarray, kind: str) -> None:
        """Two threads' accesses are ordered only by the end of a launch, or by a barrier of their own program."""
        same_launch = earlier >> 32 >= self._first_program
        unordered = (earlier >> 32 != now >> 32) | (earlier >> 10 == now >> 10)
        if (same_launch & unordered & (earlier != now)).any():
            raise KernelFault(f"race: {kind}")
