"""Problems for whole layers."""

from jax_fp4._ops.matmul.activations import named_epilogue
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Mlp, Operand


def gated_mlp(tokens, width, f, weights, routing=None):
    """A SwiGLU layer in bfloat16, of experts if it has `routing`."""
    batch, m = (routing.experts, tokens * routing.choices) if routing else (1, tokens)
    operands, grouped = (Operand("bfloat16"), weights, "bfloat16"), routing is not None
    gate = Epilogue(function=named_epilogue("silu"))
    up = Matmul(batch, m, 2 * f, width, *operands, gate, grouped=grouped)
    return Mlp(up, Matmul(batch, m, width, f, *operands, grouped=grouped), routing)
