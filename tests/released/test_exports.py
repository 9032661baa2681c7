"""Programs that earlier releases exported still load and compute the same."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import oracle
from jax_fp4._backend import devices, native
from released.export_program import SIZES, operands


@pytest.fixture(params=["0.1.0", "0.2.0"])
def exported(request):
    pytest.importorskip("flatbuffers")
    stored = Path(__file__).with_name(f"{request.param}.exported").read_bytes()
    return jax.export.deserialize(bytearray(stored))


def test_it_runs_on_the_default_device(exported):
    if jax.default_backend() == "gpu" and devices.target_of(jax.devices()[0]).name != "sm_90":
        pytest.skip("it holds binaries for Hopper only")
    arrays, (x, bias, w, experts) = zip(*operands().values(), strict=True)
    got = exported.call(*arrays)
    oracle.assert_product(got["row"], x[:1], w.T)
    oracle.assert_product(got["rows"], x, w.T, bias=bias)
    oracle.assert_product(got["grouped"][:, None], x[:, None], experts.repeat(SIZES, 0).mT)
    np.testing.assert_allclose(got["dense"], w, rtol=2.0**-22)


def test_the_launcher_reads_its_plans(exported):
    escaped = re.findall(r'plan = "(JFP4PLAN(?:[^"\\]|\\.)*)"', exported.mlir_module())
    assert len(escaped) == 4
    for text in escaped:
        plan = re.sub(rb"\\(\\|\w\w)", unescape, text.encode())
        assert plan[8] == 1
        native.module.check_plan(plan)


def unescape(match):
    return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())
