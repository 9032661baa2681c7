"""The main loop of the few-row kernel on AMD's data-centre GPUs, read from its assembly."""

import re

import pytest

from harness.code_object import kernel_metadata
from harness.problems import product
from jax_fp4_kernels import select
from jax_fp4_kernels.core.problem import Operand
from jax_fp4_kernels.core.target import TARGETS

pytest.importorskip("triton", minversion="3.9")

# From the data sheets: compute units, their clock in Hz, and bytes a second from memory.
SHEETS = {"gfx942": (304, 2.1e9, 5.3e12), "gfx950": (256, 2.4e9, 8e12)}
LANES_PER_CLOCK = 64  # Four SIMDs of 16 lanes
BYTES_PER_WEIGHT = {"mxfp4": 1 / 2 + 1 / 32, "nvfp4": 1 / 2 + 1 / 16}
DECODERS = {
    ("gfx942", "mxfp4"): "v_perm_b32",
    ("gfx942", "nvfp4"): "v_perm_b32",
    ("gfx950", "mxfp4"): "v_cvt_scalef32_pk_bf16_fp4",
    ("gfx950", "nvfp4"): "v_cvt_scalef32_pk_f32_fp4",
}


def main_loop(assembly):
    """The instructions of the one basic block that holds MFMAs. It must branch to itself."""
    (block,) = (b for b in re.split(r"(?m)^(?=\.LBB)", assembly) if "v_mfma" in b)
    body, _ = re.split(rf"s_cbranch\w+ {re.escape(block.partition(':')[0])}\n", block)
    return re.findall(r"(?m)^\t([a-z].*)", body)


@pytest.mark.parametrize("m,experts", [(1, 0), (4, 0), (16, 0), (64, 32)])
@pytest.mark.parametrize("name,format", DECODERS)
def test_widening_keeps_up_with_memory(name, format, m, experts):
    layout = "aiter" if (name, format) == ("gfx950", "mxfp4") else "plain"  # as `prepare` gives
    b, target = Operand(format, layout, batched=bool(experts)), TARGETS[name]
    p = product(m, 8192, 8192, "bfloat16", b, "bfloat16", experts or 1, grouped=bool(experts))
    kernel = select.rank([p], target)[0].kernel
    config = kernel.configs(p, target)[0]
    step = kernel.plan(p, target, config).steps[0]
    metadata, loop = kernel_metadata(step.binary.image), main_loop(step.binary.assembly)

    def count(prefix):
        return sum(line.startswith(prefix) for line in loop)

    assert metadata[".vgpr_spill_count"] == metadata[".private_segment_fixed_size"] == 0
    weights = config.block_n * config.block_k // step.threads  # Per lane and iteration.
    assert count(DECODERS[name, format]) >= weights / 2

    # Weights and activations come 16 bytes at a time. Each 32 weights have one load of scales.
    activations = -(-config.block_m * config.block_k // (8 * step.threads))
    assert count("buffer_load_dwordx4") == weights // 32 + activations
    assert count(("buffer_load", "global_load")) == 2 * weights // 32 + activations

    # The next step's loads stay in flight while this step is multiplied.
    first_load = next(i for i, line in enumerate(loop) if line.startswith("buffer_load"))
    assert not any("vmcnt" in line for line in loop[first_load:])
    assert not any(line.startswith("v_mfma") for line in loop[:first_load])

    units, hertz, bandwidth = SHEETS[name]
    budget = units * hertz * LANES_PER_CLOCK * BYTES_PER_WEIGHT[format] / bandwidth
    assert count("v_") / weights < budget, f"{count('v_') / weights:.2f} for each weight"
