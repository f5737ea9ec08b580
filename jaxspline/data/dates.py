"""NumPy's dates and durations as numbers of days, and back, without losing a digit."""

import numpy as np
from numpy.typing import NDArray

from jaxspline.support.types import EitherArray

_PER_DAY = {"D": 1, "h": 24, "m": 1440} | {
    unit: 86_400 * 1000**power
    for power, unit in enumerate(("s", "ms", "us", "ns", "ps", "fs", "as"))
}


def as_days(times: np.ndarray) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Two terms that add up to the days since 1970, or to the length in days. NaT gives NaN."""
    unit = np.datetime_data(times.dtype)[0]
    unit = unit if unit in _PER_DAY else "D"
    ticks = times.astype(f"{times.dtype.kind}8[{unit}]", copy=False).astype(np.int64)
    # The first term counts parts of a day that are a power of two, so it is exact.
    parts = _PER_DAY[unit] & -_PER_DAY[unit]
    rest = np.fmod(ticks, _PER_DAY[unit] // parts)  # with the sign of ticks, so nothing cancels
    whole = (ticks - rest) // (_PER_DAY[unit] // parts)
    missing = np.isnat(times)
    first, second = whole / parts, rest / float(_PER_DAY[unit])
    return np.where(missing, np.nan, first), np.where(missing, np.nan, second)


def as_dates(days: EitherArray, fraction: EitherArray) -> np.ndarray:
    """The dates `days + fraction` after 1970, in nanoseconds where those reach."""
    whole = np.floor(days)
    rest = (days - whole) + fraction
    unit = "us" if np.any(np.abs(whole + rest) > 50_000) else "ns"
    with np.errstate(invalid="ignore"):  # NaN becomes NaT
        ticks = np.round(rest * _PER_DAY[unit]).astype(f"timedelta64[{unit}]")
        return whole.astype("datetime64[D]") + ticks
