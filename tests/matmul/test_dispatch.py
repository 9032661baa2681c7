"""The choice of kernel, with stand-in kernels so that no compiler is needed."""

import warnings

import jax
import jax.numpy as jnp
import pytest

import jax_fp4
from jax_fp4._backend import devices, fallback, first_use, gpu, serve
from jax_fp4_kernels import select
from jax_fp4_kernels.core import tuning
from jax_fp4_kernels.core.expression import Expression, Function, Input, Node
from jax_fp4_kernels.core.kernel import Kernel, Unavailable
from jax_fp4_kernels.core.plan import Binary, Launch, LaunchPlan
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Operand
from jax_fp4_kernels.core.target import TARGETS

X = jax.ShapeDtypeStruct((4, 64), jnp.bfloat16)
W = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones((64, 8)), "mxfp4", axis=0))
BLOCKED = jax.eval_shape(
    lambda: (
        jax_fp4.FP4Array.from_parts(
            jnp.zeros((8, 32), jnp.uint8), jnp.zeros(512, jnp.uint8), "mxfp4", layout="blocked"
        ).T
    )
)
UNUSUAL = {"is_default": lambda *_: False}


def kernel(family, refuses=lambda problem: False, missing=False, name=None, **options):
    def plan(problem, target, config):
        if missing:
            raise Unavailable(f"Run: pip install {family}")
        binary = Binary(family.encode(), f"code of {family}", "none")
        return LaunchPlan((Launch(binary, "entry", (1, 1, 1), 32, ()),) * 2, scratch_bytes=256)

    def why_not(problem, target):
        return "it is fussy" if refuses(problem) else None

    ran_on = frozenset({"sm_90"})
    name = name or f"{family}_a"
    return Kernel(name, family, Matmul, why_not, lambda *_: [0], plan, ran_on, **options)


@pytest.fixture
def lower(monkeypatch):
    """Lowers for sm_90 with the given kernels, and says which of them were launched."""
    launched = []

    def launch(plan, problem, inputs, name):
        assert {key: x.shape for key, x in inputs.items()} == {
            b.name: b.shape for b in problem.inputs
        }
        launched.append(name)
        return {b.name: jnp.zeros(b.shape, b.dtype) for b in problem.outputs}

    def lower(kernels, x=X, w=W, **options):
        monkeypatch.setattr(select, "KERNELS", tuple(kernels))
        launched.clear()
        traced = jax.jit(lambda x, w: jax_fp4.matmul(x, w, **options)).trace(x, w)
        traced.lower(lowering_platforms=("cuda",))
        return list(launched)

    monkeypatch.setattr(gpu, "launch", launch)
    monkeypatch.setattr(devices, "attached_target", lambda platform: None)
    monkeypatch.setenv("JAX_FP4_TARGET", "sm_90")
    return lower


def test_the_first_kernel_that_takes_the_problem_serves(lower):
    kernels = [kernel("hopper", lambda p: p.m > 2), kernel("cute", **UNUSUAL), kernel("triton")]
    assert lower(kernels, jax.ShapeDtypeStruct((2, 64), jnp.bfloat16)) == ["hopper_a"]
    assert lower(kernels) == ["triton_a"]
    assert lower(kernels, kernel="cute") == lower(kernels, kernel="cute_a") == ["cute_a"]
    assert lower(kernels, kernel="reference") == []


def test_the_lowest_cost_wins_and_a_slower_kernel_can_still_be_named(lower):
    few = kernel("hopper", name="few", cost=lambda p, *_: p.m)
    kernels = [kernel("hopper", name="many", cost=lambda *_: 3), few]
    assert lower(kernels) == lower(kernels, kernel="hopper") == ["many"]
    assert lower(kernels, jax.ShapeDtypeStruct((2, 64), jnp.bfloat16)) == ["few"]
    assert lower(kernels, kernel="few") == ["few"]


def test_a_step_that_the_kernel_does_not_fuse_follows_it(monkeypatch):
    def launch(plan, problem, inputs, name):
        assert (problem.epilogue.steps, problem.out_dtype) == ((), "float32")
        assert "bias" not in inputs
        return {"out": jnp.full(problem.outputs[0].shape, 257.0)}  # Not a bfloat16.

    monkeypatch.setattr(gpu, "launch", launch)
    monkeypatch.setattr(select, "KERNELS", (kernel("hopper"),))
    monkeypatch.setattr(devices, "target_for", lambda _: TARGETS["sm_90"])
    p = Matmul(1, 1, 2, 32, Operand("bfloat16"), Operand("mxfp4"), "bfloat16", Epilogue("float32"))
    inputs = {b.name: jnp.ones(b.shape, b.dtype) for b in p.inputs}
    out = serve.serve(p, inputs, "cuda", None)
    assert (out.dtype, out.tolist()) == (jnp.bfloat16, [[[258, 258]]])


def test_a_missing_compiler_gives_the_next_kernel_and_one_warning(lower):
    kernels = [kernel("hopper", missing=True), kernel("triton")]
    with pytest.warns(jax_fp4.FallbackWarning, match=r"triton_a.*pip install hopper") as caught:
        for m in 1, 2:
            assert lower(kernels, jax.ShapeDtypeStruct((m, 64), jnp.bfloat16)) == ["triton_a"]
    assert len(caught) == 1
    with pytest.warns(jax_fp4.FallbackWarning, match=r"plain XLA.*pip install hopper"):
        assert lower(kernels[:1]) == []


def test_a_failed_first_use_gives_the_next_kernel(lower, monkeypatch):
    monkeypatch.setattr(
        first_use, "failure", lambda k, *_: "it hung" if k.family == "hopper" else None
    )
    with pytest.warns(jax_fp4.FallbackWarning, match="it hung"):
        assert lower([kernel("hopper"), kernel("triton")]) == ["triton_a"]


def test_forcing_a_kernel_that_cannot_serve_lists_those_that_can(lower):
    kernels = [kernel("hopper", lambda _: True), kernel("cute"), kernel("triton", missing=True)]
    with pytest.raises(ValueError, match=r"it is fussy. Kernels that can: 'cute'"):
        lower(kernels, kernel="hopper")
    with pytest.raises(
        ValueError, match=r"pip install triton. Kernels that can: 'cute', 'reference'"
    ):
        lower(kernels, kernel="triton")
    with pytest.raises(ValueError, match=r"needs a GPU.*can: 'cpu', 'reference'"):
        jax_fp4.explain(X, W, target="cpu", kernel="triton")


def test_tuning_wins_but_never_picks_an_unrepeatable_kernel(lower, monkeypatch):
    kernels = [
        kernel("hopper"),
        kernel("aiter", name="aiter_split_k", repeatable=False),
        kernel("cute", **UNUSUAL),
    ]
    monkeypatch.setattr(tuning, "preferred", lambda *_: "cute_a")
    assert lower(kernels) == ["cute_a"]
    assert lower(kernels, kernel="hopper") == ["hopper_a"]
    monkeypatch.setattr(tuning, "preferred", lambda *_: "aiter_split_k")
    assert lower(kernels) == ["hopper_a"]
    assert lower(kernels, kernel="aiter") == ["aiter_split_k"]


def test_a_layout_is_converted_only_if_no_kernel_reads_it(lower):
    plain_only = kernel("hopper", lambda p: p.b.layout != "plain")
    assert lower([plain_only, kernel("triton")], w=BLOCKED) == ["triton_a"]
    with pytest.warns(jax_fp4.FallbackWarning, match="from the 'blocked' layout"):
        assert lower([plain_only], w=BLOCKED) == ["hopper_a"]


def test_a_gpu_that_is_neither_attached_nor_named(lower, monkeypatch):
    monkeypatch.delenv("JAX_FP4_TARGET")
    with pytest.warns(jax_fp4.FallbackWarning, match="JAX_FP4_TARGET"):
        assert lower([kernel("hopper")]) == []


def test_a_reported_fallback_still_raises_under_an_error_filter():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fallback.warn("slow")
        fallback.warn("slow")
    assert len(caught) == 1
    with pytest.raises(jax_fp4.FallbackWarning, match="slow"):
        fallback.warn("slow")


def test_explain_reports_the_choice(monkeypatch):
    unfused = kernel("triton", lambda p: p.quantize_a is not None)
    monkeypatch.setattr(select, "KERNELS", (kernel("hopper", missing=True), unfused))
    plan = jax_fp4.explain(X, W, target="sm_90", quantize_a="nvfp4", out_dtype=jnp.float32)
    assert (plan.kernel, plan.family, plan.run_on_hardware) == ("triton_a", "triton", True)
    assert (plan.binaries, plan.assembly()) == ((b"triton",), "code of triton")
    for fact in (
        "pip install hopper",
        "-> float32",
        "M=4 N=8 K=64",
        "before the kernel",
        "256 bytes",
    ):
        assert fact in str(plan)
    assert not jax_fp4.explain(X, W, target="gfx950").run_on_hardware
    with pytest.raises(ValueError, match=r"`target` must be one of.*'sm_1'"):
        jax_fp4.explain(X, W, target="sm_1")


def test_explain_takes_every_kind_of_call():
    experts = jax.eval_shape(lambda w: w[None], W)
    sizes = jax.ShapeDtypeStruct((1,), jnp.int32)
    assert "experts=1" in str(jax_fp4.explain(X, experts, group_sizes=sizes, target="cpu"))
    noisy = jax_fp4.Quantizer("mxfp4", key=jax.random.key(0))
    assert "mxfp4 x mxfp4" in str(jax_fp4.explain(X, W, quantize_a=noisy, target="cpu"))
    assert jax_fp4.explain(jnp.ones((0, 64)), W, target="sm_90").kernel == "reference"
    assert jax_fp4.explain(X, W, target="cpu").binaries == ()


@pytest.mark.parametrize(
    "step",
    [
        {"prologue": Expression((Node("input"),), (Input("matrix", "float32"),))},
        {"parts": (3, 5)},
        {"epilogue": Epilogue(function=Function(Expression((Node("product"),))))},
    ],
)
def test_steps_are_fused_only_within_the_family_of_the_usual_kernel(step, monkeypatch):
    p = Matmul(1, 4, 8, 64, Operand("bfloat16"), Operand("mxfp4"), "bfloat16", **step)
    fuses = frozenset({"prologue", "parts", "function"})
    plain, rival = kernel("hopper"), kernel("triton", fuses=fuses)
    monkeypatch.setattr(select, "KERNELS", (plain, rival))
    assert serve.optional_kernel(p, TARGETS["sm_90"], None) is None
    monkeypatch.setattr(select, "KERNELS", (plain, rival, kernel("hopper", name="b", fuses=fuses)))
    choice = serve.optional_kernel(p, TARGETS["sm_90"], None)
    assert (choice.kernel.name, choice.problem) == ("b", p)


@pytest.mark.parametrize(
    "call,is_direct",
    [
        (lambda x, w: jax_fp4.matmul(x, w[0], bias=jnp.ones(8), quantize_a="fp8"), True),
        (lambda x, w: x @ w, True),
        (lambda x, w: jax_fp4.grouped_matmul(x[0], w, [1, 2]), True),
        (lambda x, w: jax_fp4.einsum("btk,kn->bnt", x, w[0]), False),
        (lambda x, w: jax_fp4.einsum("tbk,bkn->btn", x[:, :2], w), False),
        (lambda x, w: jax_fp4.einsum("btk,kn->btn", x, w[0], bias=jnp.ones((3, 8))), False),
        (lambda x, w: jax_fp4.matmul(x, w, precision="highest"), False),
        (lambda x, w: jax.vmap(lambda x: jax_fp4.grouped_matmul(x, w, [1, 2]))(x), False),
    ],
)
def test_only_a_product_that_needs_nothing_but_reshapes_can_be_fused_with(call, is_direct):
    w = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones((2, 64, 8)), "nvfp4", axis=1))
    with jax.disable_jit():  # Newer versions of JAX would leave the product inside a call.
        equations = jax.make_jaxpr(call)(jnp.ones((2, 3, 64)), w).eqns
    (product,) = (eqn for eqn in equations if eqn.primitive.name == "fp4_matmul")
    leaves = [jnp.zeros(v.aval.shape, v.aval.dtype) for v in product.invars]
    found = product.params["operation"].as_problem(*leaves)
    assert (found is not None) == is_direct
    if is_direct:
        assert {b.name: b.shape for b in found[0].inputs} == {
            n: x.shape for n, x in found[1].items()
        }


@pytest.mark.parametrize("options", [{}, {"group_sizes": jnp.array([1, 3])}])
@pytest.mark.parametrize("quantize_b", [None, "fp8", jax_fp4.Quantizer("fp8")])
def test_only_quantize_b_lets_a_kernel_round_the_weights(options, quantize_b):
    w = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones((2, 64, 8)), "nvfp4", axis=1))
    plan = jax_fp4.explain(X, w, target="cpu", quantize_a="fp8", quantize_b=quantize_b, **options)
    assert ("may round the weights" in str(plan)) == (quantize_b is not None)
