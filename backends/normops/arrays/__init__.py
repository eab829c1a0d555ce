"""The kinds of array, behind one small class each. A framework is imported only when used."""

from normops.arrays.dtypes import DTYPES, accumulator, finfo
from normops.arrays.frameworks import Framework
from normops.arrays.layout import Array, Layout

__all__ = ["DTYPES", "Array", "Framework", "Layout", "accumulator", "finfo"]
