"""Runs a causal language model in transformers, to see its layers' inputs and score its outputs.

Nothing here knows any architecture. transformers renames, joins and stacks weights as it loads
them, so a weight is recognised by the values of its first row, whenever torch multiplies by it.
"""

import codecs
import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

try:
    import torch
    import transformers
except ImportError as error:
    raise ImportError(
        "--calibrate runs the model with torch and transformers. Install them with "
        "`pip install 'jax_fp4[calibrate]'`."
    ) from error

_FLOAT32_BYTES = 4 << 30  # On a CPU, smaller checkpoints run in float32, which is faster there.
_PROBE_TOKENS = 16
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm", "addmm")

Observer = Callable[[bytes, Any], None]  # Takes a weight's fingerprint and its input, `[..., K]`.


def fingerprint(row: Any) -> bytes:
    """Identifies a weight by its first row, whichever floating-point type it was loaded in."""
    if isinstance(row, np.ndarray):
        row = torch.from_numpy(row.astype(np.float32))
    return row.bfloat16().float().cpu().numpy().tobytes()


@contextlib.contextmanager
def _explaining_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and the models' code raise errors of every type.
        advice = "Upgrade transformers"
        if marked := [file.name for file in folder.glob("[!.]*.json") if _has_bom(file)]:
            advice = f"Save {', '.join(sorted(marked))} as UTF-8 without a byte-order mark"
        raise ValueError(
            f"transformers {transformers.__version__} cannot run {folder} as a causal language "
            f"model, which --calibrate needs. {advice}, or leave out --calibrate. "
            f"It said: {type(error).__name__}: {_first_line(error):.400}"
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]  # The next ones may list every class of transformers.


def _has_bom(file: Path) -> bool:
    """Whether `file` starts with a byte-order mark, which transformers does not accept."""
    with contextlib.suppress(OSError), file.open("rb") as stream:
        return stream.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE))
    return False


def tokenize(folder: Path, text: str) -> tuple[list[int], list[int]]:
    """The tokens that the model expects at the start of any input, and those of `text`."""
    with _explaining_failures(folder):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
        return start, tokenizer.encode(text, add_special_tokens=False, verbose=False)


class LanguageModel:
    """A dense model in torch.

    Attributes:
        context: the most tokens that it takes at once, or None if it has no limit.
        vocabulary: the number of rows in its embedding table.
    """

    def __init__(self, folder: Path, nbytes: int) -> None:
        has_gpu = torch.cuda.is_available()
        self._options: dict[str, Any] = {
            "dtype": "auto" if has_gpu or nbytes > _FLOAT32_BYTES else torch.float32,
            "device_map": "auto" if has_gpu else None,
            "experts_implementation": "eager",  # Then each expert has a product of its own.
        }
        with _explaining_failures(folder):
            auto: Any = transformers.AutoModelForCausalLM
            self._model, loading = auto.from_pretrained(
                folder, trust_remote_code=False, output_loading_info=True, **self._options
            )
            if missing := sorted(loading["missing_keys"]):
                raise ValueError(f"the checkpoint has no {missing[0]}")
            self.vocabulary = len(self._model.get_input_embeddings().weight)
            self._probe = np.arange(1, _PROBE_TOKENS + 1)
            self._probe_logits = self.logits(self._probe)
        self.context = getattr(
            self._model.config.get_text_config(), "max_position_embeddings", None
        )
        lists = [m for m in self._model.modules() if isinstance(m, torch.nn.ModuleList)]
        self._blocks = list(max(lists, key=_parameter_count, default=[]))
        # What the first `_skipped` blocks give for the probe and for each window.
        self._skipped, self._outputs = 0, [None]

    @torch.inference_mode()
    def logits(self, tokens: np.ndarray) -> Any:
        ids = torch.as_tensor(tokens, device=self._model.device)[None]
        return self._model(input_ids=ids, use_cache=False).logits[0].float()

    def observe(
        self, windows: list[np.ndarray], observer: Observer, last: int, resume: int
    ) -> Iterator[None]:
        """Runs each window as far as block `last`, and yields after each.

        The outputs of the blocks before `resume` are kept, so that the next call need not run them.
        A model whose blocks share other state than their outputs is always run from the start.
        """
        if self._skipped and not self._skipping_is_exact():
            self._skipped = 0
        is_kept = self._skipped < resume <= min(last + 1, len(self._blocks))
        kept: list[Any] = []

        def keep(module: Any, args: Any, output: Any) -> None:
            kept[-1] = _cloned(output)

        with contextlib.ExitStack() as hooks:
            if is_kept:
                hooks.enter_context(self._blocks[resume - 1].register_forward_hook(keep))
            for block in self._blocks[last : last + 1]:
                hooks.enter_context(block.register_forward_hook(_stop))
            for i, window in enumerate([self._probe, *windows]):
                kept.append(None)
                watching = _Watcher(observer) if i else contextlib.nullcontext()
                with self._skipping(i), watching, contextlib.suppress(_Stopped):
                    self.logits(window)
                if i:
                    yield
        if is_kept:
            self._skipped, self._outputs = resume, kept

    def reload(self, weights: Callable[[], Iterator[tuple[str, np.ndarray]]]) -> None:
        """Replaces the model's weights by these, which have the checkpoint's names."""
        kind, config, dtype = type(self._model), self._model.config, self._model.dtype
        self._model, self._blocks, self._outputs = None, [], []
        state = {name: _to_torch(values, dtype) for name, values in weights()}
        self._model = kind.from_pretrained(None, config=config, state_dict=state, **self._options)

    def _skipping_is_exact(self) -> bool:
        with self._skipping(0), contextlib.suppress(Exception):  # The skipped state may be missed.
            return torch.allclose(self.logits(self._probe), self._probe_logits, 1e-4, 1e-4)
        return False

    @contextlib.contextmanager
    def _skipping(self, window: int) -> Iterator[None]:
        """Makes each of the first blocks return what the last of them gave before."""
        forwards = {block: block.forward for block in self._blocks[: self._skipped]}
        for block in forwards:
            block.forward = lambda *args, **kwargs: _cloned(self._outputs[window])
        try:
            yield
        finally:
            for block, forward in forwards.items():
                block.forward = forward


class Hessians:
    """An `Observer` that sums `x.T @ x` over the inputs of each group of weights."""

    def __init__(self, groups: Mapping[bytes, list[int]]) -> None:
        """`groups` gives the numbers of the groups that have a weight with each fingerprint."""
        self._groups = groups
        self._sums: dict[int, tuple[Any, int]] = {}
        self._latest: tuple[Any, set[int]] = None, set()

    def __call__(self, key: bytes, x: Any) -> None:
        if key not in self._groups:
            return
        if x is not self._latest[0]:  # q, k and v have one input, which is counted once.
            self._latest = x, set()
        rows = x.reshape(-1, x.shape[-1]).float()
        for group in set(self._groups[key]) - self._latest[1]:
            self._latest[1].add(group)
            total, count = self._sums.get(group) or (rows.new_zeros(2 * rows.shape[1:]), 0)
            self._sums[group] = total.addmm_(rows.T, rows), count + int(rows.any(1).sum())

    def pop(self, group: int) -> tuple[np.ndarray, int] | None:
        """A group's Hessian and its number of tokens, or None if no token reached it."""
        total, count = self._sums.pop(group, (None, 0))
        return (total.cpu().numpy(), count) if count else None


def log_probabilities(model: LanguageModel, window: np.ndarray) -> Any:
    """The log-probabilities of each next token, `[tokens - 1, vocabulary]`."""
    return model.logits(window)[:-1].log_softmax(-1).cpu()


def surprise(log_p: Any, window: np.ndarray) -> float:
    """The sum of the negative log-probabilities of the window's own tokens."""
    return -float(log_p[np.arange(len(log_p)), window[1:]].double().sum())


def divergence(log_p: Any, log_q: Any) -> float:
    """The sum of each token's KL divergence of `q` from `p`."""
    return sum(
        float((p.exp() * (p - q)).nansum())  # Some models give unused tokens no probability.
        for p, q in zip(log_p.split(64), log_q.split(64), strict=True)
    )


class _Watcher(torch.overrides.TorchFunctionMode):
    """Reports each product with a matrix, or with a stack of matrices, to an observer."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        operands = args[1:3] if name == "addmm" else args[:2]  # The bias of `addmm` comes first.
        if name in _PRODUCTS and len(operands) == 2 and operands[1].numel():
            x, w = operands
            if w.ndim == 2:
                self.observer(fingerprint(w[0] if name == "linear" else w[:, 0]), x)
            elif w.ndim == x.ndim == 3 and len(w) == len(x):
                for own, matrix in zip(x, w, strict=True):
                    self.observer(fingerprint(matrix[:, 0]), own)
        return func(*args, **(kwargs or {}))


class _Stopped(Exception):
    """Ends a forward pass early."""


def _stop(*_: Any) -> None:
    raise _Stopped


def _cloned(output: Any) -> Any:
    """A copy of a block's output, since the next block may change its input in place."""
    return jax.tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, output)


def _parameter_count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _to_torch(values: np.ndarray, dtype: Any) -> Any:
    if values.dtype.kind in "iub":
        return torch.from_numpy(values)
    tensor = torch.from_numpy(values.astype(np.float32))
    return tensor.to(dtype) if tensor.ndim >= 2 else tensor  # Some vectors must stay in float32.
