"""Finding the sizes that a traced file is right for.

Most of a trace's conditions are harmless, such as one that only chose a memory layout. So each is put to the test:
the file is run at a small size where it does not hold.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rpnkit.export.conditions import Conditions
from rpnkit.spec import limits
from rpnkit.spec.sizes import ValidSizes

TRACED_BATCH, TRACED_ROWS = 2, 11  # tracing takes a size of 1 as fixed
_OTHER_BATCH = 3
_THIN, _LONG = 32, 288
_MOST_PIXELS = 2_500_000  # in one trial. Sizes that only a larger one could vouch for are left out
_DENSE_SIDES = 512  # so many of the smallest sides are all looked at, and larger ones in steps of a tenth

Table = NDArray[np.bool_]  # [heights, widths]


class Trial(NamedTuple):
    batch: int
    height: int
    width: int
    crowded: bool = False  # with as many proposals and detections as the model lets through
    in_doubt: bool = False  # it breaks a condition, so even a slight difference counts

    def __str__(self) -> str:
        return f"{self.batch} made-up image(s) of {self.height}x{self.width}"


class WrongAtEverySize(Exception):
    """A trial failed that no bound on the sizes would keep out. Its one argument is that trial."""


class SizeSearch:
    def __init__(self, conditions: Conditions, multiple: int) -> None:
        """Padded sides are multiples of `multiple`."""
        self.conditions = conditions
        steps = np.geomspace(1, max(limits.MAX_SIDE // multiple, 1), 110).round().astype(int)
        sides = np.union1d(multiple * np.union1d(np.arange(1, _DENSE_SIDES), steps), conditions.traced_size)
        self.sides = sides[sides <= limits.MAX_SIDE]
        heights, widths = self.sides[:, None], self.sides[None, :]
        self.possible = heights * widths <= limits.MAX_PIXELS
        self.affordable = heights * widths <= max(_MOST_PIXELS, np.prod(conditions.traced_size))
        # Very short sides count as dear, since a network may not take them at all.
        self.cost = (np.abs(heights - 64) + 64) * (np.abs(widths - 64) + 64)
        self.wrong: Table = np.zeros_like(self.possible)

        broken = conditions.broken(batch=TRACED_BATCH, height=heights, width=widths, rows=TRACED_ROWS)
        # PyTorch also assumes that no map is one cell across, and notes no condition for that.
        thin = [np.broadcast_to(side <= n * _THIN, self.wrong.shape) for side in (heights, widths) for n in (1, 2)]
        traced = self._place(*conditions.traced_size)
        # Where each condition that is still in doubt does not hold, by its number.
        self.doubts = {i: table & self.possible for i, table in enumerate([*broken, *thin]) if not table[traced]}
        self.cleared: set[int] = set()
        self.as_traced: Table = ~np.any([self.wrong, *(t for t in broken if not t[traced])], axis=0)

    def plain_trial(self) -> Trial:
        """The cheapest that breaks no condition."""
        return Trial(TRACED_BATCH, *self._size(self._cheapest(self.as_traced)))

    def run(self, small_size: tuple[int, int], passes: Callable[[Trial], bool]) -> ValidSizes | None:
        """None is every size."""
        self.passes = passes
        small = self._place(*small_size)
        batch_is_right = self._try(small, _OTHER_BATCH)
        for size in ((_THIN, _LONG), (_LONG, _THIN)):
            self._try(self._place(*size))
        while self.doubts:
            self._settle(next(iter(self.doubts)))
        region = self._right_region()
        if not (batch_is_right and region[small]):
            small = self._cheapest(region & self.affordable)
            self._require(Trial(_OTHER_BATCH, *self._size(small)))
        self._try_other_counts(*self._size(small))
        return self._as_bounds(region)

    def _try(self, place: tuple[int, int], batch: int = 1) -> bool:
        trial = Trial(batch, *self._size(place), in_doubt=not self.as_traced[place])
        broken_here = [number for number, table in self.doubts.items() if table[place]]
        if self.passes(trial):
            self.cleared.update(broken_here)
            for number in broken_here:
                del self.doubts[number]
            return True
        if not broken_here:
            raise WrongAtEverySize(trial)
        self.wrong[place] |= batch == 1
        return False

    def _settle(self, number: int) -> None:
        """Clear that condition, or rule out the sizes where it does not hold."""
        suspects = [number]
        candidates = self.doubts[number] & self.affordable & ~self.wrong
        if candidates.any():
            # The cheapest size may break other conditions too. If it fails, try one that breaks the fewest.
            others = np.sum([*self.doubts.values()], axis=0)
            alone = self._cheapest(candidates & (others == others[candidates].min()))
            if any(self._try(place) for place in dict.fromkeys([self._cheapest(candidates), alone])):
                return
            suspects = [other for other, table in self.doubts.items() if table[alone]]
        for suspect in suspects:
            self.wrong |= self.doubts.pop(suspect)

    def _try_other_counts(self, height: int, width: int) -> None:
        """Conditions on the batch size, or on a head's rows, must be harmless: no file records bounds for those."""
        batches = np.arange(1, min(_MOST_PIXELS // (height * width), limits.MAX_BATCH) + 1)
        by_batch = self.conditions.broken(batch=batches, height=height, width=width, rows=TRACED_ROWS)
        doubted = [broken for number, broken in enumerate(by_batch) if number not in self.cleared and broken.any()]
        for batch in sorted({int(batches[broken.argmax()]) for broken in doubted} - {_OTHER_BATCH}):
            self._require(Trial(batch, height, width, in_doubt=True))
        rows = np.arange(TRACED_ROWS, 4096)
        by_rows = self.conditions.broken(batch=TRACED_BATCH, height=height, width=width, rows=rows)
        if any(broken.any() and not broken[0] for broken in by_rows):
            self._require(Trial(_OTHER_BATCH, *self.conditions.traced_size, crowded=True, in_doubt=True))

    def _require(self, trial: Trial) -> None:
        if not self.passes(trial):
            raise WrongAtEverySize(trial)

    def _right_region(self) -> Table:
        """The rectangle around the traced size that grows on each side in turn, until it would hold a wrong size."""
        if not self.wrong.any():
            return ~self.wrong
        row, column = self._place(*self.conditions.traced_size)
        bounds = [row, row + 1, column, column + 1]  # top, bottom, left, right
        growing = [0, 1, 2, 3]
        while growing:
            for side in list(growing):
                grown = bounds.copy()
                grown[side] += 1 if side % 2 else -1
                top, bottom, left, right = grown
                if 0 <= grown[side] <= len(self.sides) and not self.wrong[top:bottom, left:right].any():
                    bounds = grown
                else:
                    growing.remove(side)
        region = np.zeros_like(self.wrong)
        region[bounds[0] : bounds[1], bounds[2] : bounds[3]] = True
        return region

    def _as_bounds(self, region: Table) -> ValidSizes | None:
        if region.all():
            return None
        heights, widths = self.sides[region.any(1)].tolist(), self.sides[region.any(0)].tolist()
        top, left = (1 if sides[0] == self.sides[0] else sides[0] for sides in (heights, widths))
        bottom, right = (limits.MAX_SIDE if sides[-1] == self.sides[-1] else sides[-1] for sides in (heights, widths))
        return ValidSizes(smallest=(top, left), largest=(bottom, right))

    def _cheapest(self, among: Table) -> tuple[int, int]:
        row, column = np.unravel_index(np.where(among, self.cost, np.inf).argmin(), among.shape)
        return int(row), int(column)

    def _place(self, height: int, width: int) -> tuple[int, int]:
        """In the tables, of the smallest size that holds this one."""
        row, column = np.searchsorted(self.sides, (height, width)).clip(max=len(self.sides) - 1)
        return int(row), int(column)

    def _size(self, place: tuple[int, int]) -> tuple[int, int]:
        return int(self.sides[place[0]]), int(self.sides[place[1]])
