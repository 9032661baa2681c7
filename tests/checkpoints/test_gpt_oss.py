"""The gpt-oss example, on a small random checkpoint in the published layout."""

import json
import runpy
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import oracle

ROOT = Path(__file__).parents[2]
SETTINGS = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size": 64,
    "intermediate_size": 32,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 3,
    "vocab_size": 48,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}
LINEAR = {"q_proj": 64, "k_proj": 32, "v_proj": 32, "o_proj": 64}
PROMPTS = [[5, 17, 2, 40, 9, 33, 8, 21, 4, 11], [7, 1]]


def script(path):
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / path)))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The folder, and the dense weights as transformers holds them."""
    save_file = pytest.importorskip("safetensors.numpy").save_file
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("gpt_oss")
    shapes = {"model.embed_tokens.weight": (48, 64), "lm_head.weight": (48, 64)}
    norms, packed, experts = ["model.norm"], {}, {}
    for at in "model.layers.0", "model.layers.1":
        norms += [f"{at}.input_layernorm", f"{at}.post_attention_layernorm"]
        layers = {f"self_attn.{name}": n for name, n in LINEAR.items()} | {"mlp.router": 4}
        for name, n in layers.items():
            shapes |= {f"{at}.{name}.weight": (n, 64), f"{at}.{name}.bias": (n,)}
        shapes[f"{at}.self_attn.sinks"] = (4,)
        for name, k in (f"{at}.mlp.experts.gate_up_proj", 64), (f"{at}.mlp.experts.down_proj", 32):
            data = rng.integers(0, 256, (4, 64, k // 2), np.uint8)
            scales = rng.integers(122, 126, (4, 64, k // 32), np.uint8) - 3 * (k == 32)
            packed[f"{name}_blocks"] = data.reshape(4, 64, -1, 16)
            packed[f"{name}_scales"] = scales.astype(np.uint8)
            experts[name] = oracle.decode(data, scales, "mxfp4").mT.astype(np.float32)
            shapes[f"{name}_bias"] = (4, 64)
    dense = {name: rng.standard_normal(shape, np.float32) / 6 for name, shape in shapes.items()}
    dense |= {f"{name}.weight": rng.uniform(0.5, 1.5, 64).astype(np.float32) for name in norms}
    save_file(dense | packed, folder / "model.safetensors")
    config = SETTINGS | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, dense | experts


def test_logits_and_text_are_those_of_transformers(checkpoint):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    folder, weights = checkpoint
    theirs = transformers.GptOssForCausalLM(transformers.GptOssConfig(**SETTINGS)).eval()
    theirs.load_state_dict({name: torch.tensor(w) for name, w in weights.items()})

    model = script("examples/gpt_oss.py")
    config = model.Config.from_hugging_face(SETTINGS, devices=2)
    params = model.load_params(config, folder, "float32")
    replies = model.generate(config, params, PROMPTS, 9)
    tokens, padding = np.array([PROMPTS[0], [0] * 8 + PROMPTS[1]]), np.array([0, 8])
    cache = model.empty_cache(config, 2, 28, "float32")  # As above, so nothing more is compiled.
    first, cache = model.forward(config, params, cache, tokens, 0, padding)
    second, _ = model.forward(config, params, cache, np.array(replies)[:, :1], 10, padding)
    for prompt, reply, got in zip(PROMPTS, replies, np.stack([first, second], 1), strict=True):
        with torch.no_grad():
            want = theirs(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].numpy()
        np.testing.assert_allclose(got, want[:2], atol=1e-4 * np.abs(want).max())
        assert reply == want.argmax(-1).tolist()

    end = replies[0][2]
    cut = [reply[: (*reply, end).index(end)] for reply in replies]
    assert model.generate(config, params, PROMPTS, 9, {end}) == cut


def test_from_a_folder_to_text(checkpoint, monkeypatch, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(48)}, unk_token="w0")
    tokenizers.Tokenizer(words).save(str(checkpoint[0] / "tokenizer.json"))
    monkeypatch.setattr(sys, "argv", ["gpt_oss.py", str(checkpoint[0]), "Why?", "--tokens", "3"])
    script("examples/gpt_oss.py").main()
    prompt, reply = capsys.readouterr().out.strip().splitlines()
    assert prompt == "> Why?" and [word[0] for word in reply.split()] == ["w"] * 3


def test_the_benchmark_runs(capsys):
    settings = SETTINGS | {"layer_types": ["sliding_attention"]}
    script("benchmarks/gpt_oss.py").measure(settings, [2], tokens=2, context=8, repeats=1)
    assert "batch   2" in capsys.readouterr().out


def test_one_tokens_product_and_routing_with_ties():
    model, rng = script("examples/gpt_oss.py"), np.random.default_rng(0)
    x, w = rng.standard_normal((1, 1, 64), np.float32), rng.standard_normal((8, 64), np.float32)
    np.testing.assert_allclose(jax.jit(model.product)(x, w), x @ w.T, atol=1e-5)
    experts, weights = jax.jit(model.route, static_argnums=1)(np.float32([[0, 2, -1, 2, 0]]), 3)
    assert experts.tolist() == [[1, 3, 0]]
    np.testing.assert_allclose(weights[0], np.exp([2, 2, 0]) / (2 * np.e**2 + 1), rtol=1e-6)
