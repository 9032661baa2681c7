"""PEFT's adapters, through `lora.load` and `lora.save`."""

import json
import socket
import subprocess
import sys
from pathlib import Path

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


def write_peft(folder, modules, outputs=8, **config):
    """As PEFT lays it out. Returns each module's `B @ A`."""
    tensors, updates = {}, {}
    for seed, (module, rank) in enumerate(modules.items()):
        a, b = normal(rank, 32, seed=seed), normal(outputs, rank, seed=seed)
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


def test_a_weight_named_value_keeps_its_name(tmp_path):
    (update,) = write_peft(tmp_path, {"attn.value": 4}).values()
    tuned = lora.load(tmp_path, {"attn": {"key": W0, "value": W1}})["attn"]["value"]
    assert_close((tuned.lora_a @ tuned.lora_b).T, np.float32(update))


@pytest.mark.parametrize(
    ("params", "config", "message"),
    [
        ({"k": W0}, {}, "Left over:\n  q$"),
        ({"q": W0[:4]}, {}, r"at 'q'.* \[rank, 32\] and \[4, rank\]"),
        ({"q": normal(8, 16)}, {}, "at 'q'.* does not fit"),
        ({"q": W0}, {"use_dora": True}, "use_dora=True"),
        ({"q": W0}, {"next_year_config": {"on": True}}, "next_year_config"),
        ({"q": W0}, {"r": 8}, "have 4 rows.* a rank of 8"),
        ({"q": W0}, {"rank_pattern": {"q": 2}}, "a rank of 2"),
        ({"q": W0}, {"lora_alpha": float("nan")}, "`lora_alpha` must be a finite"),
        ({"q": W0}, {"alpha_pattern": {"q": "8"}}, "`alpha_pattern` must be"),
        ({"q": W0}, {"alpha_pattern": {"(": 8}}, "`alpha_pattern` must be"),
        *[
            ({"q": W0}, {"init_lora_weights": name}, f"init_lora_weights='{name}'")
            for name in ("pissa_niter_4", "OLoRA", "loftq", "astra", "not_yet_invented")
        ],
    ],
)
def test_adapters_that_do_not_fit_are_refused(tmp_path, params, config, message):
    write_peft(tmp_path, {"q": 4}, **config)
    with pytest.raises(ValueError, match=message):
        lora.load(tmp_path, params)


@pytest.mark.parametrize(
    "key,others,config,inputs_first",
    [
        ("weight", {}, {}, False),
        ("weight", {}, {"fan_in_fan_out": True}, True),
        ("weight", {"k": {"weight": W0.T}}, {}, True),
        ("kernel", {}, {}, True),
    ],
)
def test_a_square_dense_weight_gets_its_adapter_the_right_way_round(
    tmp_path, key, others, config, inputs_first
):
    (update,) = write_peft(tmp_path, {"q": 4}, outputs=32, **config).values()
    dense = jnp.asarray(normal(32, 32))
    tuned = lora.load(tmp_path, {"q": {key: dense}} | others)
    want = dense + 1.5 * (update.T if inputs_first else update)
    assert_close(lora.merge(tuned)["q"][key], np.float32(want))
    with pytest.raises(ValueError, match="square"):
        lora.load(tmp_path, {"q": dense})


def test_an_nnx_model_takes_an_adapter_on_its_dense_layer(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    layers = (nnx.Linear(32, 32, use_bias=False, rngs=nnx.Rngs(i)) for i in range(2))
    model, x = nnx.Sequential(*layers), normal(3, 32)
    first = np.asarray(model.layers[0].kernel[...])
    jax_fp4.nnx.quantize_model(model, "nvfp4", include="layers/1")
    (update,) = write_peft(tmp_path, {"layers.0": 4}, outputs=32, r=4.0).values()
    want = model.layers[1](np.float32(x @ (first + 1.5 * update.T)))
    tuned = lora.load(tmp_path, model)
    assert_close(tuned(x), want)
    lora.save(tmp_path / "again", tuned)
    assert_close(lora.load(tmp_path / "again", model)(x), want)


def test_adapters_alone_save_as_the_whole_model_does(tmp_path):
    params = {"layers.0.q.weight": W0, "layers.0.experts.up.weight": EXPERTS}
    tuned = lora.add(params, rank=2, alpha=6, key=jax.random.key(0))
    lora.save(tmp_path / "whole", tuned)
    lora.save(tmp_path / "alone", jax_fp4.partition(tuned, include="lora_")[0])
    for file in (tmp_path / "whole").iterdir():
        assert file.read_bytes() == (tmp_path / "alone" / file.name).read_bytes()


def test_adapters_that_are_sharded_over_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("distributed_save.py"), tmp_path, str(port)]
    children = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [child.wait(120) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    w = lora.load(tmp_path, {"w": W0})["w"]
    np.testing.assert_array_equal(w.lora_a, np.arange(64).reshape(32, 2))
    np.testing.assert_array_equal(w.lora_b, np.arange(16).reshape(2, 8))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_peft_agrees_on_experts_and_dense_layers_in_both_directions(tmp_path, model_type):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "moe_intermediate_size": 32,
        "head_dim": 16,
    }
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    sizes |= {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 1, "vocab_size": 8}

    def build():
        transformers.set_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config)

    def weights(model):
        return {name: w.numpy().copy() for name, w in model.state_dict().items()}

    dense = weights(build())
    options = {"r": 2, "lora_alpha": 5, "rank_pattern": {"experts.down_proj": 3}}
    options["target_parameters"] = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    theirs = peft.get_peft_model(build(), config)
    theirs.save_pretrained(tmp_path / "theirs")
    want = weights(theirs.merge_and_unload())

    axis = -2 if model_type == "gpt_oss" else -1
    params = jax_fp4.quantize_tree(dense, "mxfp4", include=r"experts\.\w+_proj$", axis=axis)
    tuned = lora.load(tmp_path / "theirs", params)
    lora.save(tmp_path / "ours", tuned)
    again = weights(peft.PeftModel.from_pretrained(build(), tmp_path / "ours").merge_and_unload())
    adapted = {name: w for name, w in tuned.items() if isinstance(w, lora.Adapted)}
    assert len(adapted) == 3
    for name, w in adapted.items():
        update = w.dequantize() - w.base.dequantize()
        np.testing.assert_allclose(update, want[name] - dense[name], atol=1e-6)
        np.testing.assert_allclose(again[name], want[name], atol=1e-6)


def test_an_adapter_file_with_no_tensors_is_refused(tmp_path):
    write_peft(tmp_path, {})
    with pytest.raises(ValueError, match="holds no tensors"):
        lora.load(tmp_path, {"q.weight": W0})


def test_an_adapter_loads_beside_its_quantised_bases_config(tmp_path):
    (update,) = write_peft(tmp_path, {"q": 4}).values()
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    merged = lora.merge(lora.load(tmp_path, {"q.weight": W0}))
    np.testing.assert_allclose(merged["q.weight"], VALUES0 + 1.5 * update, 1e-5, 1e-6)
