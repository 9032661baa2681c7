"""`convert --calibrate`: rounds each weight to suit the inputs that it gets from a text."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from tqdm.auto import tqdm

from jax_fp4._arrays.array import FP4Array
from jax_fp4._checkpoints import layer_names
from jax_fp4._checkpoints.fp4_weight import host_array
from jax_fp4._checkpoints.linear_layers import Part, Plan
from jax_fp4._checkpoints.load import list_entries
from jax_fp4._checkpoints.stored import Stored
from jax_fp4._models.rounding import Inputs, round_weights

DEFAULT_TOKENS = 16384
_FEWEST_TOKENS = 128
_WINDOW = 1024
_EXCERPT = 16 * _WINDOW  # Characters. Few tokenisers average even half as many in a window.
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}"
_TOKENIZER_FILE = re.compile(r"tokenizer\.json|vocab|tekken|tiktoken|\.model")
_HELD_OUT_WINDOWS = 2  # At most. Their dense logits are kept until the files are written.
_HESSIAN_BYTES = 256 << 20  # Held at once, unless a single block needs more.
_MOST_HESSIAN_BYTES = 4 << 30  # A block that needs more than this takes several passes.


@dataclass(frozen=True)
class Quality:
    """How the written model compares with the dense one, on text that calibration did not see.

    Attributes:
        kl: the mean KL divergence of its predictions from the dense model's, in nats for a token.
        tokens: the number of predictions.
    """

    kl: float
    perplexity: float
    dense_perplexity: float
    tokens: int


class Calibration:
    """One calibrated conversion. Construct it, then call `round_weights` and `measure`.

    Attributes:
        unreached: the weights that no token reached, which were rounded without calibration.
    """

    def __init__(self, text_file: str | os.PathLike[str], most_tokens: int) -> None:
        """Checks what can be checked before a model is downloaded."""
        self.file, self.most_tokens = Path(text_file).expanduser(), most_tokens
        if most_tokens < _FEWEST_TOKENS:
            raise ValueError(f"--calibration-tokens must be {_FEWEST_TOKENS} or more.")
        advice = "--calibrate takes a UTF-8 text file of a few thousand words or more."
        if self.file.suffix.lower() in (".json", ".jsonl"):
            raise ValueError(
                f"{self.file} is JSON, whose syntax and escapes would be taken for text. {advice} "
                "Extract the text, as `jq -r .text` does. To calibrate on the JSON itself, give "
                "the file another suffix."
            )
        try:
            self.text = _excerpts(self.file, most_tokens + _HELD_OUT_WINDOWS * _WINDOW)
        except (OSError, UnicodeError) as error:
            raise ValueError(f"{self.file} cannot be read: {error}. {advice}") from None
        if "\0" in self.text:
            raise ValueError(f"{self.file} holds NUL bytes, so it is UTF-16 or binary. {advice}")
        if not self.text.strip():
            raise ValueError(f"{self.file} is empty. {advice}")
        # This imports torch and transformers, which nothing else needs.
        from jax_fp4._checkpoints import language_model

        self.lm = language_model

    def round_weights(self, folder: Path, plan: Plan, format: str) -> dict[str, FP4Array]:
        """The weights of `plan` in FP4, with NumPy leaves."""
        if not any(map(_TOKENIZER_FILE.search, os.listdir(folder))):
            raise ValueError(f"--calibrate needs the model's tokeniser, and {folder} has none.")
        start, tokens = self.lm.tokenize(folder, self.text)
        if len(tokens) < _FEWEST_TOKENS:
            raise ValueError(
                f"{self.file} is too short: it has {len(tokens)} tokens. --calibrate needs "
                f"at least {_FEWEST_TOKENS}, and does best with {DEFAULT_TOKENS} or more."
            )
        self.model = self.lm.LanguageModel(folder, sum(t.nbytes for t in plan.tensors))
        windows, self.held_out = self._windows(start, tokens)
        largest = max(window.max() for window in windows + self.held_out)
        if largest >= self.model.vocabulary:
            raise ValueError(
                f"The tokeniser in {folder} finds token {largest} in {self.file}, but the model "
                f"has only {self.model.vocabulary} tokens. Restore the model's own tokeniser, or "
                "remove the added tokens from the text."
            )
        self.dense = [self.lm.log_probabilities(self.model, window) for window in self.held_out]

        groups = _groups(plan)
        passes = _passes(groups)
        rounded: dict[str, list[FP4Array]] = {}
        reached: set[str] = set()
        with tqdm(desc="Calibrating", total=len(groups), bar_format=_BAR, mininterval=2) as bar:
            for batch, following in zip(passes, [*passes[1:], []], strict=True):
                numbers: dict[bytes, list[int]] = {}
                for i, group in enumerate(batch):
                    for matrix in group:
                        numbers.setdefault(self.lm.fingerprint(matrix.read()[0]), []).append(i)
                hessians = self.lm.Hessians(numbers)
                resume = _block(following[0]) if following else 0
                for _ in self.model.observe(windows, hessians, _block(batch[-1]), resume):
                    bar.update(len(batch) / 2 / len(windows))
                for i, group in enumerate(batch):
                    inputs = hessians.pop(i)
                    reached |= {matrix.name for matrix in group if inputs}
                    for matrix, w in zip(group, _round(group, inputs, format), strict=True):
                        rounded.setdefault(matrix.name, []).append(w)
                    bar.update(min(1 / 2, len(groups) - bar.n))
        if not reached:
            raise ValueError(
                f"transformers multiplied by none of the weights in {folder}, so they cannot be "
                "calibrated. Leave out --calibrate."
            )
        self.plan = plan
        self.unreached = [name for name in plan.weights if name not in reached]
        return {
            name: found[0] if len(plan.weights[name].shape) == 2 else _stacked(found)
            for name, found in rounded.items()
        }

    def measure(self, written: Path) -> Quality:
        """Runs the model again, with the weights that are read back from the folder `written`."""
        self.model.reload(lambda: _as_dense_checkpoint(written, self.plan))
        kl = surprise = dense_surprise = 0.0
        for window, dense in zip(self.held_out, self.dense, strict=True):
            own = self.lm.log_probabilities(self.model, window)
            kl += self.lm.divergence(dense, own)
            surprise += self.lm.surprise(own, window)
            dense_surprise += self.lm.surprise(dense, window)
        count = sum(map(len, self.dense))
        perplexities = math.exp(surprise / count), math.exp(dense_surprise / count)
        return Quality(kl / count, *perplexities, count)

    def _windows(
        self, start: list[int], tokens: list[int]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Windows to calibrate on, spread over the text, and windows from its end to hold out."""
        limits = _WINDOW, self.model.context or _WINDOW, self.most_tokens, len(tokens) // 4
        size = min(limits) - len(start)
        count = len(tokens) // size
        held = min(_HELD_OUT_WINDOWS, max(count // 8, 1))
        used = min(count - held, self.most_tokens // size)
        numbers = [i * (count - held) // used for i in range(used)], range(count - held, count)
        first, second = (
            [np.array(start + tokens[i * size : (i + 1) * size]) for i in own] for own in numbers
        )
        return first, second


def _excerpts(file: Path, tokens: int) -> str:
    """The file's text or, if it is far longer than `tokens` tokens, evenly spaced parts of it.

    A tokeniser needs about a hundred times the memory of its text, so a corpus must be cut first.
    """
    kept, stride = [], 1
    with file.open(encoding="utf-8-sig") as stream:
        for number, excerpt in enumerate(iter(lambda: stream.read(_EXCERPT), "")):
            if number % stride == 0:
                kept.append(excerpt)
            if len(kept) > 2 * (tokens // _WINDOW + 1):
                kept, stride = kept[::2], 2 * stride
    return "".join(kept)


def _groups(plan: Plan) -> list[list[Part]]:
    """The matrices to round, in the order of their blocks. Those of one group share an input."""
    weights, groups = plan.weights, []
    for name, joined in layer_names.joined(weights).items():
        part = weights[name]
        if len(part.shape) == 3:
            groups += [[expert] for expert in part.experts()]
            continue
        same_input = [
            weights[other] for other in joined if weights[other].shape[1] == part.shape[1]
        ]
        if same_input[0] is part:
            groups.append(same_input)
    return sorted(groups, key=_block)


def _block(group: list[Part]) -> int:
    return next(int(word) for word in group[0].name.split(".") if word.isdigit())


def _passes(groups: list[list[Part]]) -> list[list[list[Part]]]:
    """Splits the groups into batches, each of which takes one pass over the text."""
    passes: list[list[list[Part]]] = []
    held = 0
    for group in groups:
        size = 4 * group[0].shape[1] ** 2
        in_same_block = passes and _block(passes[-1][-1]) == _block(group)
        if not passes or held + size > (_MOST_HESSIAN_BYTES if in_same_block else _HESSIAN_BYTES):
            passes.append([])
            held = 0
        passes[-1].append(group)
        held += size
    return passes


def _round(group: list[Part], inputs: tuple[np.ndarray, int] | None, format: str) -> list[FP4Array]:
    """The group's matrices in FP4. Without inputs, it minimises each block's squared error."""
    hessian, tokens = inputs or (np.zeros(2 * group[0].shape[1:], np.float32), 0)
    if not np.isfinite(hessian).all():
        raise group[0].tensor.fault(
            "got NaN or infinite inputs. Skip it, or leave out --calibrate."
        )
    # As one matrix, they get the one global scale that engines need.
    rows = np.concatenate([matrix.read().astype(np.float32) for matrix in group])
    (w,) = jax.device_get(round_weights([rows], Inputs(hessian, tokens), format))
    edges = np.cumsum([matrix.shape[0] for matrix in group[:-1]], dtype=int)
    parts = zip(np.split(w.data, edges), np.split(w.scales, edges), strict=True)
    return [host_array(data, scales, format, w.global_scale) for data, scales in parts]


def _stacked(experts: list[FP4Array]) -> FP4Array:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *experts)


def _as_dense_checkpoint(written: Path, plan: Plan) -> Iterator[tuple[str, np.ndarray]]:
    """The source's tensors, with the values that the written files hold for them."""
    entries = {entry.name: entry for entry in list_entries(written)}
    for tensor in plan.tensors:
        if tensor.name not in plan.reasons or plan.reasons[tensor.name]:
            yield tensor.name, tensor.read()
            continue
        values = np.empty(tensor.shape, np.float32)
        for part in plan.parts[tensor.name]:
            w: FP4Array = jax.device_put(entries[part.name].read())
            _view(values, tensor, part)[...] = w.dequantize()
        yield tensor.name, values


def _view(values: np.ndarray, tensor: Stored, part: Part) -> np.ndarray:
    """The elements of `values`, which has `tensor`'s shape, that `part` stands for."""
    if part.tensor != tensor:
        values = values[(part.tensor.offset - tensor.offset) // part.tensor.nbytes]
    return part.select(values)
