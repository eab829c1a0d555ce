"""What a backend is, and what it is asked to plan for."""

from normops.interface.backend import Backend, Wrapper, takes_form
from normops.interface.limits import Limits
from normops.interface.problem import Kernel, Operands, Problem

__all__ = ["Backend", "Kernel", "Limits", "Operands", "Problem", "Wrapper", "takes_form"]
