"""Counts of gaps between tokens, in buckets under 0.8% wide."""

# Compiled by mypyc.
from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

FINEST: Final = 16  # the narrowest bucket is 2**16 ticks, 66 ns
PER_OCTAVE: Final = 128
BUCKETS: Final = (64 - FINEST) * PER_OCTAVE


class Histogram:
    def __init__(self) -> None:
        self.counts = vec[i64]([0] * BUCKETS)
        self.shift: i64 = FINEST  # the last gap's, which is nearly always near the next one's

    def add(self, gap: i64, weight: i64) -> None:
        bucket = self._bucket(gap)
        self.counts[bucket] += weight

    def add_series(self, first: i64, slope: i64, gaps: i64, weight: i64) -> None:
        """Add first, first + slope, and so on, a bucket at a time."""
        while gaps > 0:
            bucket = self._bucket(first)
            room = (((first >> self.shift) + 1) << self.shift) - 1 - first
            inside = gaps if slope * (gaps - 1) <= room else room // slope + 1
            self.counts[bucket] += inside * weight
            first += inside * slope
            gaps -= inside

    def _bucket(self, gap: i64) -> i64:
        shift = self.shift
        while gap >> shift >= 2 * PER_OCTAVE:
            shift += 1
        while shift > FINEST and gap >> shift < PER_OCTAVE:
            shift -= 1
        self.shift = shift
        return (shift - FINEST) * PER_OCTAVE + (gap >> shift)


def middle(bucket: int) -> float:
    """The tick at the middle of a bucket."""
    octave = max(0, bucket // PER_OCTAVE - 1)
    return (bucket - octave * PER_OCTAVE + 0.5) * 2.0 ** (octave + FINEST)
