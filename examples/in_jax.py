"""RMSNorm in JAX."""

import jax
import jax.numpy as jnp

import normops


@normops.backend(arrays="jax", op="rms_norm", dtypes="float32")
@jax.jit
def rms_norm(x, gamma, eps):
    return (x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * gamma).astype(x.dtype)
