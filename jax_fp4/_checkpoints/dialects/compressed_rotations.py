"""The rotations of layers' inputs in compressed-tensors' `transform_config`, as MR-GPTQ writes.

A group `G` of transforms gives a layer `L` the matrix `L.G_input.weight`. Layers share the matrices
of one size, and transformers saves a shared tensor only once. So the group's `targets` must be
matched to know which layers are rotated.
"""

import re
from collections.abc import Iterator
from typing import Any

from jax_fp4._checkpoints.checkpoint import Checkpoint, UnknownScheme, dig, expect, sections
from jax_fp4._checkpoints.layer_names import TABLE_OR_ROUTER
from jax_fp4._checkpoints.stored import Entry, Stored
from jax_fp4._checkpoints.transforms import Rotation, RotationFinder

_FOLDED = ("weight_input", "weight_output")  # These leave nothing to do at run time.
_LINEAR = re.compile("Linear$")  # The target that stands for every linear layer.


def finder(checkpoint: Checkpoint) -> RotationFinder | None:
    rotations = [_InputRotation(checkpoint, *found) for found in _online(checkpoint.config)]

    def find(weight: Entry) -> Rotation | None:
        found = [rotation.of(weight) for rotation in rotations if rotation.applies_to(weight)]
        if len(found) > 1:
            raise weight.parts[0].fault("has several rotations of its input, and only one is read.")
        return found[0] if found else None

    return find if rotations else None


def _online(config: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name, settings and `apply` entry of each transform that runs with the model."""
    transforms = sections(config, "transform_config")
    for name, group in (sections(transforms, "config_groups") or transforms).items():
        uses = dig(group, "apply")
        for use in uses if isinstance(uses, list) else [None]:
            if dig(use, "location") == "input":
                expect(group, type=("hadamard", "random-hadamard", "random-matrix"))
                yield name, group, use
            elif dig(use, "location") not in _FOLDED:
                raise UnknownScheme(
                    f"transform_config's {name!r:.100} rotates something other than a layer's "
                    "input at run time"
                )


class _InputRotation:
    def __init__(
        self, checkpoint: Checkpoint, name: str, group: dict[str, Any], use: dict[str, Any]
    ) -> None:
        self.checkpoint, self.group, self.use = checkpoint, group, use
        self.module = f".{name}_input"
        self.targets, self.ignore = _patterns(use, "targets"), _patterns(use, "ignore")
        self.unquantized = _patterns(checkpoint.config, "ignore")
        self.shared = {
            (name.rpartition(".")[2], tensor.shape[:1]): tensor
            for name, tensor in checkpoint.tensors.items()
            if name.rpartition(".")[0].endswith(self.module)
        }
        # Patterns are for transformers' names, whose prefixes may differ from the checkpoint's.
        layers = {name.rpartition(".")[0] for name in checkpoint.tensors} | {"Linear", "lm_head"}
        unmatched = [p for p in self.targets if not any(map(p.match, layers))]
        if not self.targets or (unmatched and not checkpoint.is_one_shard):
            raise UnknownScheme(f"a target of transform_config's {name!r:.100} matches no layer")
        self.ignore_is_sure = all(any(map(p.match, layers)) for p in self.ignore)
        # These dense linear layers are not ignored, but are stored under some other name.
        self.renamed = [
            name
            for name in checkpoint.config.get("ignore") or []
            if not (name.startswith("re:") or f"{name}.weight" in checkpoint.tensors)
            if not (checkpoint.is_one_shard or _matches(self.ignore, name))
        ]

    def applies_to(self, weight: Entry) -> bool:
        layer, is_quantized = weight.name.removesuffix(".weight"), len(weight.parts) > 1
        if f"{layer}{self.module}.weight" in self.checkpoint.tensors:
            return True
        if layer.endswith("_input") or _matches(self.ignore, layer):
            return False
        is_target = _matches(self.targets, layer) or (
            _LINEAR in self.targets and (is_quantized or self._is_linear(weight, layer))
        )
        if is_target and not is_quantized and not self.ignore_is_sure:
            raise weight.parts[0].fault(
                "may or may not be rotated, since transform_config ignores layers by names that "
                "the checkpoint does not use. To load the rest, leave it out with `exclude=`."
            )
        return is_target

    def _is_linear(self, weight: Entry, layer: str) -> bool:
        """Whether a dense weight is that of a `torch.nn.Linear`.

        A checkpoint lists the linear layers that it leaves dense. It also lists routers, whose
        class depends on the model and on the version of transformers.
        """
        is_listed = _matches(self.unquantized, layer)
        if TABLE_OR_ROUTER.search(layer) if is_listed else self.renamed:
            raise weight.parts[0].fault(
                "may or may not be rotated. transform_config rotates every torch.nn.Linear, and "
                "the checkpoint does not record whether this layer is one. In config.json, add "
                f"{layer!r} to the transform's `targets` if it is, or to its `ignore` if it is not."
            )
        return is_listed

    def of(self, weight: Entry) -> Rotation:
        size = self.group.get("head_dim") or weight.shape[-1]

        def part(leaf: str) -> Stored:
            own = f"{weight.name.removesuffix('.weight')}{self.module}.{leaf}"
            shared = self.shared.get((leaf, (size,))) if isinstance(size, int) else None
            return self.checkpoint.companion(weight.parts[0], own, *[shared.name] if shared else [])

        if self.group["type"] == "random-matrix":  # It is stored as it is applied.
            return Rotation(part("weight"), is_signs=False)
        permutation = part("perm") if self.group.get("randomize") else None
        return Rotation(part("weight"), True, bool(self.use.get("inverse")), permutation)


def _patterns(settings: dict[str, Any], key: str) -> list[re.Pattern[str]]:
    """Each entry is a layer's name, a class's name, or a regular expression after "re:"."""
    entries = settings.get(key) or []
    try:
        return [
            re.compile(entry[3:] if entry.startswith("re:") else re.escape(entry) + "$")
            for entry in ([entries] if isinstance(entries, str) else entries)
        ]
    except (TypeError, AttributeError, re.error):
        raise UnknownScheme(f"{key} is {entries!r:.100}") from None


def _matches(patterns: list[re.Pattern[str]], layer: str) -> bool:
    return any(pattern.match(layer) for pattern in patterns)
