"""Runs products on a Hopper GPU with one configuration, as that GPU or as another."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import pytest

from jax_fp4_kernels import select
from jax_fp4_kernels.core import nvrtc
from jax_fp4_kernels.core.target import TARGETS, Feature, Target
from jax_fp4_kernels.cuda.gemv import plan as gemv
from jax_fp4_kernels.cuda.small_m import plan as small_m

_BLACKWELL = TARGETS["sm_120"].features & ~Feature.SCALED_MMA


class Forced(NamedTuple):
    """`gpu` is "hopper", "ampere" or "blackwell". Few SMs give each block several tiles."""

    config: object
    gpu: str = "hopper"
    sm_count: int | None = None

    @property
    def kernel(self):
        suffix = {gemv.Config: "gemv", small_m.Config: "decode"}.get(type(self.config), "gemm")
        return f"{'hopper' if self.gpu == 'hopper' else 'ampere'}_{suffix}"

    def apply(self, monkeypatch):
        (usual,) = (k for k in select.KERNELS if k.name == self.kernel)

        def plan(p, target, config):
            count = self.sm_count or target.sm_count
            return usual.plan(p, dataclasses.replace(target, sm_count=count), config)

        only = dataclasses.replace(usual, cost=None, configs=lambda *_: [self.config], plan=plan)
        monkeypatch.setattr(select, "KERNELS", [only if k is usual else k for k in select.KERNELS])
        if self.gpu == "blackwell":
            pretend_to_be_blackwell(monkeypatch)


def pretend_to_be_blackwell(monkeypatch):
    """`kernel="ampere"` then runs Blackwell's paths, with its conversions done in software."""
    read = nvrtc._sources.__wrapped__
    stand_in = Path(__file__).with_name("blackwell.cuh").read_text()

    def sources(path):
        return read(path) | ({path: stand_in} if path == "cuda/common/blackwell.cuh" else {})

    monkeypatch.setattr(nvrtc, "_sources", sources)
    monkeypatch.setattr(Target, "as_ampere", lambda t: dataclasses.replace(t, features=_BLACKWELL))


def each(*choices):
    names = ["-".join(map(str, (f.gpu, *dataclasses.astuple(f.config)))) for f in choices]
    return pytest.mark.parametrize("forced", choices, ids=names)
