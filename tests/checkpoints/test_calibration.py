"""`convert --calibrate`, on small random models with a tokeniser of whole words."""

import json
import re
import sys

import numpy as np
import pytest

import jax_fp4
from jax_fp4.__main__ import main
from jax_fp4._checkpoints import calibration

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

WORDS = [f"w{i}" for i in range(64)]
TOKENS = np.random.default_rng(0).integers(0, 12, 2048)  # Few words, so the inputs have low rank.
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 63}
SIZES |= {"initializer_range": 0.1, "max_position_embeddings": 128}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "num_hidden_layers": 1}


def prepare(folder, model_type="llama", **sizes):
    """Writes a model and a text. Returns the model, and the arguments that convert it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder / "dense")
    words = {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(WORDS)}, "unk_token": "w0"}
    described = {"model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}, "added_tokens": []}
    (folder / "dense/tokenizer.json").write_text(json.dumps(described))
    (folder / "dense/tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    (folder / "text").write_text(" ".join(WORDS[i] for i in TOKENS))
    return model, ["convert", str(folder / "dense"), str(folder / "out")]


def held_out(model):
    """The log-probabilities for the text's last two windows, and the tokens that came."""
    windows = torch.tensor(TOKENS[-256:]).reshape(2, 128)
    with torch.no_grad():
        return model(windows).logits[:, :-1].double().log_softmax(-1), windows[:, 1:, None]


@pytest.mark.parametrize(
    "model_type,sizes", [("llama", {}), ("mixtral", EXPERTS), ("gpt_oss", EXPERTS)]
)
def test_calibration_lowers_the_kl_that_it_reports(tmp_path, capsys, model_type, sizes):
    model, command = prepare(tmp_path, model_type, **sizes)
    assert main([*command, "--engine=transformers", f"--calibrate={tmp_path / 'text'}"]) == 0
    printed = capsys.readouterr().out
    assert main([*command[:2], str(tmp_path / "plain"), "--engine=transformers"]) == 0
    dense, tokens = held_out(model)
    load = transformers.AutoModelForCausalLM.from_pretrained
    fitted, plain = (held_out(load(tmp_path / name))[0] for name in ("out", "plain"))
    kl, plain_kl = (float((dense.exp() * (dense - q)).sum(-1).mean()) for q in (fitted, plain))
    assert kl < 0.7 * plain_kl and "reached none" not in printed
    reported = re.search(r"254 held-out tokens: KL (\S+) .* (\S+) \(dense (\S+)\)", printed)
    perplexities = [float((-p.gather(-1, tokens).mean()).exp()) for p in (fitted, dense)]
    # transformers rounds the decoded weights to bfloat16, and the KL is printed to four places.
    assert [*map(float, reported.groups())] == pytest.approx([kl, *perplexities], 0.03, 1e-4)


def test_gpt2s_conv1d_layers_become_linear_ones_for_jax(tmp_path, capsys):
    model, command = prepare(tmp_path, "gpt2", num_hidden_layers=1, n_inner=64)
    assert main([*command, "--engine=jax", f"--calibrate={tmp_path / 'text'}"]) == 0
    printed, dense = capsys.readouterr().out, held_out(model)[0]
    for name, w in jax_fp4.load(tmp_path / "out", include=r"\.c_\w+\.weight").items():
        model.get_parameter(name).data = torch.tensor(np.array(w.T.dequantize()))
    kl = float((dense.exp() * (dense - held_out(model)[0])).sum(-1).mean())
    assert f"KL {kl:.4f}" in printed and "reached none" not in printed and kl < 0.01


@pytest.mark.parametrize("blocks_share_state", [False, True])
def test_a_block_at_a_time_gives_the_same_weights(tmp_path, monkeypatch, blocks_share_state):
    command = [*prepare(tmp_path)[1][:2], f"--calibrate={tmp_path / 'text'}"]
    layer, calls, state = transformers.models.llama.modeling_llama.LlamaDecoderLayer, [], {}
    forward = layer.forward

    def counted(self, x, **options):
        calls.append(self.self_attn.layer_idx)
        state.setdefault("first", x)
        x = x + state.pop("first") if calls[-1] == 1 and blocks_share_state else x
        state["first"] = x.flip(1)
        return forward(self, x, **options)

    monkeypatch.setattr(layer, "forward", counted)
    assert main([*command, str(tmp_path / "whole")]) == 0
    whole_calls = calls.count(0)
    calls.clear()
    monkeypatch.setattr(calibration, "_HESSIAN_BYTES", 1)
    assert main([*command, str(tmp_path / "parts")]) == 0
    assert (calls.count(0) == whole_calls) != blocks_share_state
    whole, parts = (tmp_path / name / "model.safetensors" for name in ("whole", "parts"))
    assert whole.read_bytes() == parts.read_bytes()


def test_bad_input_is_named_and_leaves_nothing(tmp_path, capsys, monkeypatch):
    command, text = prepare(tmp_path)[1], tmp_path / "text"

    def refused(message, *options):
        before = sorted(tmp_path.rglob("*"))
        assert main([*command, *options]) == 2
        assert message in capsys.readouterr().err
        assert sorted(tmp_path.rglob("*")) == before

    refused("cannot be read", "--calibrate", str(tmp_path / "absent"))
    for content, message in (b" \n", "is empty"), (b"w1 w2", "has 2 tokens"), (b"\xff", "UTF-8"):
        (tmp_path / "bad").write_bytes(content)
        refused(message, "--calibrate", str(tmp_path / "bad"))
    (tmp_path / "set.jsonl").write_text('{"text": "w1 w2\\n"}\n' * 200)
    refused("Extract the text", "--calibrate", str(tmp_path / "set.jsonl"))
    refused("Leave out --scale-rule", f"--calibrate={text}", "--scale-rule=nearest")
    refused("needs --calibrate", "--calibration-tokens=512")
    with monkeypatch.context() as bare:
        bare.setitem(sys.modules, "transformers", None)
        bare.delitem(sys.modules, "jax_fp4._checkpoints.language_model")
        bare.delattr(jax_fp4._checkpoints, "language_model")
        refused("jax_fp4[calibrate]", f"--calibrate={text}")
    (tmp_path / "dense/config.json").write_text('{"model_type": "not_yet_invented"}')
    refused("cannot run", f"--calibrate={text}")
    (tmp_path / "dense/tokenizer.json").unlink()
    refused("needs the model's tokeniser", f"--calibrate={text}")


def test_the_conversion_is_kept_if_measuring_it_fails(tmp_path, capsys, monkeypatch):
    def out_of_memory(*_):
        raise RuntimeError("out of memory")

    command = prepare(tmp_path)[1]
    monkeypatch.setattr("jax_fp4._checkpoints.language_model.LanguageModel.reload", out_of_memory)
    assert main([*command, f"--calibrate={tmp_path / 'text'}"]) == 0
    assert "could not be measured. RuntimeError: out of memory" in capsys.readouterr().err
    assert jax_fp4.load(tmp_path / "out")["model.layers.1.mlp.up_proj.weight"].format == "nvfp4"


def test_a_long_text_is_sampled_from_end_to_end(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"é{i:06}" for i in range(10**6)), "utf-8")
    text = calibration.Calibration(tmp_path / "text", 4096).text
    numbers = np.array([int(word[1:]) for word in text.split()])
    assert 16 * 4096 < len(text) < 64 * 4096
    assert np.histogram(numbers, 4, (0, 10**6))[0].min() > len(numbers) / 8


def test_a_token_that_the_model_lacks_is_named(tmp_path, capsys):
    command = prepare(tmp_path, vocab_size=32, pad_token_id=31)[1]
    (tmp_path / "text").write_text("w1 w40 " * 128)
    assert main([*command, f"--calibrate={tmp_path / 'text'}"]) == 2
    assert "token 40" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name,encoding", [("config.json", "utf-16"), ("tokenizer_config.json", "utf-8-sig")]
)
def test_a_byte_order_mark_that_stops_transformers_is_named(tmp_path, capsys, name, encoding):
    command, file = prepare(tmp_path)[1], tmp_path / "dense" / name
    file.write_text(file.read_text(), encoding)
    assert main([*command, f"--calibrate={tmp_path / 'text'}"]) == 2
    assert f"Save {name} as UTF-8 without a byte-order mark" in capsys.readouterr().err
