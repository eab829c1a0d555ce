"""RMSNorm with any offset, as a subclass of Backend."""

import normops


class RMSNorm(normops.Backend):
    ops, options, directions = ("rms_norm",), ("offset",), ("forward",)

    def plan(self, problem):
        def kernel(operands, eps, out):
            x, gamma = operands["x"].astype("float64"), operands["gamma"]
            scale = 1 if gamma is None else problem.offset + gamma.astype("float64")
            y = scale * x / ((x * x).mean(-1, keepdims=True) + eps) ** 0.5
            return y.astype(operands["x"].dtype)

        return kernel
