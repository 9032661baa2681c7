"""The scripts in `examples/` that need the `examples` extra, run as a user runs them."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import jax_fp4


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setitem(sys.modules, "safetensors", None)  # Only the `test` extra has it.
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def write_tiny_gpt2(folder):
    rng = np.random.default_rng(0)
    shapes = {"wte.weight": (4, 32), "wpe.weight": (16, 32)}
    for norm in "h.0.ln_1", "h.0.ln_2", "ln_f":
        shapes |= {f"{norm}.weight": (32,), f"{norm}.bias": (32,)}
    linear = {"attn.c_attn": (32, 96), "attn.c_proj": (32, 32)}
    for name, shape in (linear | {"mlp.c_fc": (32, 64), "mlp.c_proj": (64, 32)}).items():
        shapes |= {f"h.0.{name}.weight": shape, f"h.0.{name}.bias": shape[1:]}
    arrays = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    jax_fp4.save(folder / "model.safetensors", arrays)
    config = {"n_layer": 1, "n_head": 2, "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    model = {"type": "BPE", "vocab": {letter: i for i, letter in enumerate("abcd")}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def test_gpt2_with_fp4_weights_scores_near_the_dense_model(run, tmp_path):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    write_tiny_gpt2(tmp_path)
    (text := tmp_path / "text").write_text("abcddcba" * 3)
    options = "--model", tmp_path, "--text", text, "--prompt", "ab", "--tokens", 3
    table = run("gpt2.py", "nvfp4:mse", *options).splitlines()[-2:]
    perplexity = {name: float(value) for name, value, *_ in map(str.split, table)}
    assert perplexity["nvfp4:mse"] == pytest.approx(perplexity["float32"], rel=0.05)


def test_loras_loss_falls(run):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    pytest.importorskip("optax")
    losses = [float(loss) for loss in re.findall(r"update +\d+: loss (\S+)", run("lora.py"))]
    assert losses[-1] < losses[0] / 10
