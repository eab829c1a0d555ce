"""From a call to its kernel: argument checks, the choice of a backend, and cached plans."""

from normops.dispatch.plans import DIRECT, MAX_PLANS, Route, plan, run

__all__ = ["DIRECT", "MAX_PLANS", "Route", "plan", "run"]
