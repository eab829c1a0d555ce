"""The kinds of array, behind one small class each. A framework is imported only when used."""

from normops.arrays.dtypes import CODES, DTYPES, accumulator, dtype_named, finfo
from normops.arrays.frameworks import Framework
from normops.arrays.layout import Array, Layout

__all__ = ["CODES", "DTYPES", "Array", "Framework", "Layout", "accumulator", "dtype_named", "finfo"]
