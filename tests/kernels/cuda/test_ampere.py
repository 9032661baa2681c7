"""What the `mma.sync` kernels choose and compile to on GPUs other than Hopper."""

import dataclasses
import itertools
import re

import pytest

from harness import emulator, sass
from harness.problems import random_product
from jax_fp4._backend import dispatch
from jax_fp4_kernels import select
from jax_fp4_kernels.core.encoding import encode
from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import Matmul, Operand
from jax_fp4_kernels.core.target import TARGETS, Feature
from jax_fp4_kernels.cuda.gemm_sm80 import choice
from jax_fp4_kernels.cuda.gemm_sm80.plan import PLANNER

OTHERS = [t for t in TARGETS.values() if t.has(Feature.MMA_SYNC) and not t.has(Feature.WGMMA)]
each_gpu = pytest.mark.parametrize("target", OTHERS, ids=lambda t: t.name)


def problem(format, m, target, n=8192, k=8192, experts=None):
    layout = "blocked" if target.has(Feature.SCALED_MMA) else "plain"
    b = Operand(format, layout, bool(experts), "matrix" if format == "nvfp4" else None)
    a = Operand("bfloat16")
    return Matmul(experts or 1, m, n, k, a, b, "bfloat16", grouped=bool(experts))


def served(p, target, kernel=None):
    pytest.importorskip("nvidia.cu13")
    chosen = dispatch.choose([[p]], "cuda", target, kernel)
    assert chosen.warning is None
    encode(chosen.plan, p.inputs, p.outputs)
    return chosen


@each_gpu
@pytest.mark.parametrize("format", FORMATS)
def test_few_rows_get_these_kernels_and_many_the_vendors(target, format):
    def family(m, **options):
        return select.rank([problem(format, m, target, **options)], target)[0].kernel.family

    experts = {"n": 2880, "k": 2880, "experts": 32}
    assert {family(m) for m in (1, 2, 8, 16)} == {"ampere"}
    assert {family(m, **experts) for m in (4, 64)} == {"ampere"}
    # Where there is tcgen05, mma.sync cannot keep up with memory from a few dozen rows.
    for_more = "triton" if target.has(Feature.TCGEN05) else "ampere"
    assert family(64) == family(1024, **experts) == for_more
    assert family(32) in ("ampere", for_more)
    if target.fma_per_clock >= 1024:  # Slower tensor cores hide the decoding at any M.
        assert family(4096) == "blas"
        other = Operand(next(f for f in FORMATS if f != format))  # No GPU mixes them natively.
        mixed = dataclasses.replace(problem(format, 4096, target), a=other)
        assert select.rank([mixed], target)[0].kernel.family == "blas"


@pytest.mark.parametrize(
    "gpu, format, m, experts",
    [
        ("sm_80", "nvfp4", 1, None),
        ("sm_80", "nvfp4", 64, None),
        ("sm_86", "mxfp4", 256, 32),
        ("sm_89", "nvfp4", 48, None),
    ],
)
def test_older_gpus_get_code_that_fits_them(gpu, format, m, experts):
    target = TARGETS[gpu]
    launch = served(problem(format, m, target, experts=experts), target).plan.steps[-1]
    text = sass.disassemble(launch.binary)
    assert "HMMA" in text and "STACK:0 " in text
    assert launch.shared_bytes <= 99 * 1024 and not launch.dependent
    assert m == 1 or "LDGSTS.E.BYPASS.LTC128B.128" in text


def large_tiles():
    """Each tile whose sums take 96 registers or more, dense and grouped, on the GPUs in turn."""
    gpus, formats = itertools.cycle(OTHERS), itertools.cycle(FORMATS)
    for experts in None, 8:
        widest = problem("nvfp4", 2048, TARGETS["sm_80"], experts=experts)
        for config in choice.configs(widest, TARGETS["sm_80"]):
            if config.stream_k and config.parks_cursors:
                cases = ((problem(next(formats), 2048, t, experts=experts), t) for t in gpus)
                p, target = next(case for case in cases if config in choice.configs(*case))
                label = f"{target.name}-{config.block_m}x{config.block_n}-{experts}"
                yield pytest.param(p, target, config, id=label)


@pytest.mark.parametrize("p, target, config", list(large_tiles()))
def test_the_largest_tiles_spill_nothing(p, target, config):
    pytest.importorskip("nvidia.cu13")
    launch = PLANNER.plan("ampere_gemm", p, target, config).steps[-1]
    assert "STACK:0 " in sass.resources(launch.binary)
    assert launch.shared_bytes <= target.shared_bytes


def test_a_large_tile_restores_its_cursor_after_each_main_loop():
    """Two CTAs share three tiles, so each takes several, and one is split between them."""
    target = dataclasses.replace(TARGETS["sm_80"], sm_count=2)
    p, config = (
        problem("mxfp4", 12, target, 24, 256, 3),
        choice.Config(96, 128, 128, 4, 2, 2, 1, True),
    )
    inputs, check = random_product(p, [3, 5, 2])
    with emulator.compiling(arch=800):
        check(emulator.run(PLANNER.plan("ampere_gemm", p, target, config), p, inputs))


@pytest.mark.parametrize("m", [1, 16, 3000])
def test_hopper_runs_the_ptx_of_an_a100_when_asked(m):
    def ptx(target, kernel):
        chosen = served(problem("nvfp4", m, target), target, kernel)
        steps = [step for step in chosen.plan.steps if hasattr(step, "binary")]
        text = "".join(s.binary.assembly for s in steps if s.symbol.startswith("ampere"))
        return chosen.kernel.name, set(re.findall(r"^\s*(?:@\S+ )?([a-z][\w.:]+)", text, re.M))

    hopper = TARGETS["sm_90"]
    twin = dataclasses.replace(hopper.as_ampere(), name="sm_80")
    (name, used), (wanted, known) = ptx(hopper, "ampere"), ptx(twin, None)
    assert name == wanted
    special = {"cp", "cvt", "fma", "mma", "mul", "griddepcontrol"}
    assert {x for x in used - known if x.split(".")[0] in special and "16" in x} == set()
    assert not any(x.startswith("griddepcontrol") for x in used)


@pytest.mark.parametrize(
    "gpu, format",
    [
        ("sm_100", "nvfp4"),
        ("sm_100", "mxfp4"),
        ("sm_103", "nvfp4"),
        ("sm_110", "mxfp4"),
        ("sm_120", "nvfp4"),
        ("sm_121", "mxfp4"),
    ],
)
@pytest.mark.parametrize("m", [1, 16])
def test_blackwells_main_loops_keep_up_with_memory(gpu, format, m):
    """A scheduler issues one instruction a clock, and has a quarter of the SM's bandwidth."""
    target = TARGETS[gpu]
    text = sass.disassemble(served(problem(format, m, target), target).plan.steps[-1].binary)
    loop = sass.main_loop(text, "HMMA")
    weights = 2 * sum(opcode.startswith("F2FP.BF16.E2M1") for opcode in loop)  # of one lane
    clocks = 32 * (0.5 + 1 / FORMATS[format].block_size) / (target.bytes_per_clock / 4)
    print(f"{len(loop) / weights:.2f} instructions a weight, in {clocks:.2f} clocks")
    assert "STACK:0 " in text
    assert 32 * sass.wide_loads(loop) >= weights
    assert len(loop) / weights <= clocks


@pytest.mark.parametrize("target", [*OTHERS, TARGETS["sm_90"]], ids=lambda t: t.name)
def test_the_cost_model_knows_every_configuration(target):
    """Ranking looks up the fitted costs of every configuration that fits."""
    base = problem("mxfp4", 40, target, 2880, 2880)
    for a in "bfloat16", "float16", "float32", "mxfp4":
        for p in base, problem("nvfp4", 40, target, experts=8):
            p = dataclasses.replace(p, a=Operand(a), out_dtype="float32")
            ranked = select.rank([p], target, "hopper" if target.has(Feature.WGMMA) else "ampere")
            assert ranked
