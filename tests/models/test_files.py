"""Between files and models: `assign`, PEFT's adapters and labelled Orbax checkpoints."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jax_fp4
import oracle
from jax_fp4 import lora
from models.intercepting import assert_close, normal

(W0, VALUES0), (W1, VALUES1) = (oracle.random_fp4(seed, (8, 32), "nvfp4") for seed in (0, 1))
EXPERTS, EXPERT_VALUES = oracle.random_fp4(2, (2, 8, 32), "mxfp4")
ARRAYS = {"h.0.q.weight": W0, "h.1.q.weight": W1, "norm": normal(32), "h.0.q.input_scale": 1.0}
MODEL = {"q": jax.ShapeDtypeStruct((2, 32, 2, 4), "float32"), "norm": jnp.zeros(32, "bfloat16")}
NAMES = {"(q)": (r"h.{}.\1.weight", lambda w: w.T)}


def test_assign_stacks_transposes_and_splits():
    got = jax_fp4.assign(
        {**MODEL, "own": 5 * jnp.ones(1)}, ARRAYS, NAMES | {"own": None}, ignore="input_"
    )
    want = np.stack([VALUES0.T, VALUES1.T]).reshape(2, 32, 2, 4)
    np.testing.assert_array_equal(oracle.values(got["q"]), want)
    np.testing.assert_array_equal(got["norm"], ARRAYS["norm"].astype(jnp.bfloat16), strict=True)
    assert got["own"] == 5


@pytest.mark.parametrize(
    ("names", "ignore", "message"),
    [
        (NAMES, None, r"Left over:\n  h.0.q.input_scale$"),
        ({"q": "h.{}.k"}, "q", r"Missing:\n  h.0.k, for q\n  h.1.k, for q$"),
        (
            {"q": "h.{}.q.weight"},
            "input_",
            r"'q'.* shape \(8, 32\), and the model wants \(32, 2, 4\)",
        ),
        ({"(": "x"}, None, "regular expressions"),
    ],
)
def test_assign_says_what_does_not_fit(names, ignore, message):
    with pytest.raises(ValueError, match=message):
        jax_fp4.assign(MODEL, ARRAYS, names, ignore=ignore)


def test_assign_refuses_a_square_weight_the_wrong_way_round():
    w = oracle.random_fp4(0, (32, 32), "nvfp4")[0]
    for model in {"kernel": jnp.zeros((32, 32))}, {"packed": w.T}:
        with pytest.raises(ValueError, match=r"wrong way round.* w\.T"):
            jax_fp4.assign(model, {"weight": w}, {".*": "weight"})
        (got,) = jax_fp4.assign(model, {"weight": w}, {".*": ("weight", lambda w: w.T)}).values()
        assert got.axis == -2


def test_a_weight_named_value_keeps_its_name_and_a_dtype_is_no_weight(tmp_path):
    model = {"attn": {"key": VALUES0, "value": VALUES0}, "types": [jnp.float32, np.float32]}
    params = jax_fp4.assign(model, {"attn.key": W0, "attn.value": W1})
    assert params["attn"]["value"] is W1
    assert "types" not in jax_fp4.summary(params)
    (update,) = write_peft(tmp_path, {"attn.value": 4}).values()
    tuned = lora.load(tmp_path, params)["attn"]["value"]
    assert_close((tuned.lora_a @ tuned.lora_b).T, np.float32(update))


def write_peft(folder, modules, **config):
    """As PEFT lays it out. Returns each module's `B @ A`."""
    tensors, updates = {}, {}
    for seed, (module, rank) in enumerate(modules.items()):
        a, b = normal(rank, 32, seed=seed), normal(8, rank, seed=seed)
        tensors[f"base_model.model.{module}.lora_A.weight"] = a
        tensors[f"base_model.model.{module}.lora_B.weight"] = b
        updates[module] = b.astype(np.float64) @ a
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, **config}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return updates


def test_peft_adapters_load_with_their_ranks_and_alphas_and_save_again(tmp_path):
    modules = {"layers.0.q": 4, "layers.0.experts.0.up": 4, "layers.0.experts.1.up": 1}
    patterns = {"rank_pattern": {"1.up": 1}, "alpha_pattern": {"q": 3}, "use_rslora": True}
    q, first, second = write_peft(tmp_path, modules, **patterns).values()
    params = {"layers.0.q.weight": W0, "layers.0.experts.up.weight": EXPERTS, "head.weight": W1}
    tuned = lora.load(tmp_path, params)
    merged = jax.jit(lora.merge)(tuned)
    assert tuned["head.weight"] is W1
    np.testing.assert_allclose(merged["layers.0.q.weight"], VALUES0 + 1.5 * q, 1e-5, 1e-6)
    experts = EXPERT_VALUES + np.stack([3 * first, 6 * second])
    np.testing.assert_allclose(merged["layers.0.experts.up.weight"], experts, 1e-5, 1e-6)

    lora.save(tmp_path / "again", tuned)
    config = json.loads((tmp_path / "again/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], [*config["alpha_pattern"].values()]) == (4, 24, [6])
    tensors = load_file(tmp_path / "again/adapter_model.safetensors")
    assert tensors.keys() == load_file(tmp_path / "adapter_model.safetensors").keys()
    again = lora.load(tmp_path / "again", params)
    assert jax.tree.structure(again) == jax.tree.structure(tuned)
    jax.tree.map(np.testing.assert_array_equal, again, tuned)


def test_peft_adapters_reach_kernels_with_heads_by_name(tmp_path):
    (update,) = write_peft(tmp_path, {"model.q_proj": 4}).values()
    kernel = W0.reshape(2, 4, 32).transpose(0, 2, 1)
    tuned = lora.load(tmp_path, {"query": kernel}, {"query": "model.q_proj.weight"})
    want = (VALUES0 + 1.5 * update).reshape(2, 4, 32).transpose(0, 2, 1)
    assert_close(jax.jit(lora.merge)(tuned)["query"], want.astype(np.float32))


@pytest.mark.parametrize(
    ("params", "config", "message"),
    [
        ({"k": W0}, {}, "Left over:\n  base_model.model.q.lora_A"),
        ({"q": W0[:4]}, {}, r"at 'q'.* \[rank, 32\] and \[4, rank\]"),
        ({"q": W0}, {"use_dora": True}, "use_dora=True"),
        ({"q": W0}, {"init_lora_weights": "pissa_niter_4"}, "pissa"),
    ],
)
def test_peft_adapters_that_do_not_fit_are_refused(tmp_path, params, config, message):
    write_peft(tmp_path, {"q": 4}, **config)
    with pytest.raises(ValueError, match=message):
        lora.load(tmp_path, params)
