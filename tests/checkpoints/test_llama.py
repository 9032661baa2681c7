"""The Llama example against a float64 model with no cache and no fused weights."""

import importlib
import io
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle

SETTINGS = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 48,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
}
SHAPES = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}


@pytest.fixture
def example(monkeypatch):
    for folder in "examples", "benchmarks":
        monkeypatch.syspath_prepend(Path(__file__).parents[2] / folder)
    return importlib.import_module


def random_checkpoint():
    rng = np.random.default_rng(0)
    values = {name: rng.normal(size=(48, 64)) / 4 for name in ("model.embed_tokens", "lm_head")}
    values["model.norm"] = rng.uniform(0.5, 1.5, 64)
    packed = {}
    for at in "model.layers.0", "model.layers.1":
        for norm in "input_layernorm", "post_attention_layernorm":
            values[f"{at}.{norm}"] = rng.uniform(0.5, 1.5, 64)
        for name, shape in SHAPES.items():
            pair = oracle.random_fp4(len(values), shape, "nvfp4")
            packed[f"{at}.{name}"], values[f"{at}.{name}"] = pair
    del packed["model.layers.1.self_attn.k_proj"]  # As `--skip` leaves it, between two in FP4.
    arrays = {name: jnp.asarray(value, jnp.float32) for name, value in values.items()} | packed
    return {f"{name}.weight": array for name, array in arrays.items()}, values


def log_probabilities(w, tokens):
    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[name]

    def log_softmax(x):
        return x - np.logaddexp.reduce(x, -1, keepdims=True)

    count = len(tokens)
    turn = np.exp(1j * np.outer(np.arange(count), 100.0 ** (-np.arange(8) / 8)))
    x = w["model.embed_tokens"][tokens]
    for at in "model.layers.0", "model.layers.1":
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = ((h @ w[f"{at}.self_attn.{p}_proj"].T).reshape(count, -1, 16) for p in "qkv")
        q, k = ((z[..., :8] + 1j * z[..., 8:]) * turn[:, None] for z in (q, k))
        heads = []
        for head in range(4):
            scores = (q[:, head] @ k[:, head // 2].conj().T).real / 4
            scores[np.triu_indices(count, 1)] = -np.inf
            heads.append(np.exp(log_softmax(scores)) @ v[:, head // 2])
        x = x + np.hstack(heads) @ w[f"{at}.self_attn.o_proj"].T
        h = norm(x, f"{at}.post_attention_layernorm")
        gate, up = h @ w[f"{at}.mlp.gate_proj"].T, h @ w[f"{at}.mlp.up_proj"].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{at}.mlp.down_proj"].T
    return log_softmax(norm(x, "model.norm") @ w["lm_head"].T)


def test_generation_and_perplexity(example):
    llama = example("llama")
    arrays, values = random_checkpoint()
    config = llama.Config.from_hugging_face(SETTINGS)
    params = llama.gather_params(config, arrays, jnp.float32)
    tokens = [5, 17, 2, 40]
    tokens += llama.generate(config, params, tokens, 8)
    want = log_probabilities(values, tokens)
    assert tokens[4:] == want[3:-1].argmax(-1).tolist()
    surprise = -want[np.arange(11), tokens[1:]].mean()
    assert llama.perplexity(config, params, tokens) == pytest.approx(np.exp(surprise), rel=1e-2)


def test_a_chat_follows_the_models_template(example, tmp_path, monkeypatch, capsys):
    pytest.importorskip("tokenizers")
    llama = example("llama")
    words = ["<s>", "user", "assistant", "<end>", "hi", "hello", "bye"]
    model = {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(words)}, "unk_token": "hi"}
    described = json.dumps({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}})
    template = "{{ bos_token }} {% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    template += "{% if add_generation_prompt %}assistant{% endif %}"
    settings = {"chat_template": template, "bos_token": {"content": "<s>"}, "eos_token": "<end>"}
    (tmp_path / "tokenizer.json").write_text(described)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps(SETTINGS))
    jax_fp4.save(tmp_path / "model.safetensors", random_checkpoint()[0])
    prompts = []
    monkeypatch.setattr(llama, "generate", lambda *given: prompts.append(given[2]) or [5, 3, 6])
    monkeypatch.setattr("sys.argv", ["llama.py", str(tmp_path)])
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n\nbye\n"))
    llama.main()
    assert prompts == [[0, 1, 4, 2], [0, 1, 4, 2, 5, 1, 6, 2]]
    assert capsys.readouterr().out == "hello\nhello\n"


def test_llama_3_slows_only_the_long_waves(example):
    config = example("llama").Config
    scaling = {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 50 * np.pi,  # The fifth wave, at 0.1, turns 2.5 times.
    }
    plain = config.from_hugging_face(SETTINGS).frequencies
    scaled = config.from_hugging_face(SETTINGS | {"rope_scaling": scaling}).frequencies
    np.testing.assert_allclose(np.divide(scaled, plain)[[0, 3, 4, 6]], [1, 1, 9 / 16, 1 / 8])


def test_the_benchmark_runs_and_its_two_sides_agree(example, capsys):
    few_shapes = SETTINGS | {"intermediate_size": 64, "vocab_size": 64}  # Each one is compiled.
    example("llama_decode").compare(few_shapes, "mxfp4", tokens=2, context=4, repeats=1)
    assert "the last layers differ by" in capsys.readouterr().out
