import jax
import numpy as np
import pytest

import oracle

torch = pytest.importorskip("torch")
if jax.default_backend() == "gpu" and not torch.cuda.is_available():
    pytest.skip("this torch cannot share the GPU", allow_module_level=True)

from jax_fp4.torch import from_torch, from_torchao, to_torch, to_torchao  # noqa: E402

SCALE_DTYPES = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}


def as_bytes(tensor):
    return tensor.view(torch.uint8).cpu().numpy()


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_tensors_go_both_ways_without_a_copy(format):
    w, values = oracle.random_fp4(0, (2, 8, 64), format, "row")
    data, scales, g = to_torch(w, copy=False)
    assert (data.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, SCALE_DTYPES[format])
    factor = None if g is None else g.cpu().numpy()
    decoded = oracle.decode(as_bytes(data), as_bytes(scales), format, factor)
    np.testing.assert_array_equal(decoded, values)
    back = from_torch(data, scales, g, copy=False)
    np.testing.assert_array_equal(oracle.values(back), values)
    for tensor, *leaves in (data, w.data, back.data), (scales, w.scales, back.scales):
        assert {leaf.unsafe_buffer_pointer() for leaf in leaves} == {tensor.data_ptr()}


def test_by_default_a_write_to_a_tensor_changes_no_array():
    w, values = oracle.random_fp4(0, (8, 64), "nvfp4")
    data, scales, g = to_torch(w)
    back = from_torch(data, scales, g)
    for tensor in data.view(torch.uint8), scales.view(torch.uint8), g:
        tensor.zero_()
    for array in w, back:
        np.testing.assert_array_equal(oracle.values(array), values)


def test_strided_and_unaligned_tensors_and_tiled_arrays_are_copied():
    w, values = oracle.random_fp4(0, (9, 48), "nvfp4", layout="blocked")
    data, scales, g = to_torch(w)
    for rows in slice(1, None), slice(None, None, 2):
        back = from_torch(data[rows], scales[rows], float(g))
        np.testing.assert_array_equal(oracle.values(back), values[rows])


def test_what_torch_cannot_hold_is_refused():
    w = oracle.random_fp4(0, (8, 64), "mxfp4")[0]
    data, scales, _ = to_torch(w)
    for call, message in [
        (lambda: to_torch(w.T), "Pass `w.mT`"),
        (lambda: to_torch(oracle.random_fp4(0, (8, 40), "mxfp4")[0]), "partial blocks"),
        (lambda: to_torch(np.ones(3)), "must be an FP4Array"),
        (lambda: jax.jit(to_torch)(w), "outside jit"),
        (lambda: from_torch(torch.ones(8, 32), scales), "`data` must be"),
        (lambda: from_torch(data, scales.view(torch.uint8)), "`scales` must be"),
        (lambda: from_torch(data, scales[:4]), "`scales` must have shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def torchao_tensor(format, shape, swizzled):
    x = torch.from_numpy(oracle.random_dense(0, shape, np.float32)[0])
    if format == "mxfp4":
        mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor").MXTensor
        return mx.to_mx(x, torch.float4_e2m1fn_x2, is_swizzled_scales=swizzled)
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor").NVFP4Tensor
    g = x.abs().amax((-2, -1), keepdim=x.ndim == 3) / 2688
    return nvfp4.to_nvfp4(x, per_tensor_scale=g, is_swizzled_scales=swizzled)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("shape", [(130, 96), (2, 100, 64), (2, 128, 64)])
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_from_torchao(format, shape, swizzled):
    tensor = torchao_tensor(format, shape, swizzled)
    want = tensor.dequantize(torch.float32).numpy()
    w = from_torchao(tensor, copy=False)
    np.testing.assert_allclose(w.dequantize(), want, rtol=3e-7)
    assert w.data.unsafe_buffer_pointer() == tensor.qdata.data_ptr()
    if len(shape) == 2:
        np.testing.assert_allclose(from_torchao(tensor.t()).dequantize(), want.T, rtol=3e-7)


@pytest.mark.parametrize("shape", [(8, 64), (1, 64), (3, 8, 64)])
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_to_torchao(format, shape):
    pytest.importorskip("torchao")
    w, values = oracle.random_fp4(0, shape, format)
    tensor = to_torchao(w, torch.float32, copy=False)
    np.testing.assert_allclose(tensor.dequantize().cpu(), values, rtol=3e-7)
    assert tensor.qdata.data_ptr() == w.data.unsafe_buffer_pointer()
    if shape == (8, 64):
        transposed = to_torchao(w.T, torch.float32)
        np.testing.assert_allclose(transposed.dequantize().cpu(), values.T, rtol=3e-7)


def test_what_is_not_fp4_on_both_sides_is_refused():
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor").MXTensor
    x = torch.ones(4, 64)
    for tensor in x, mx.to_mx(x, torch.float8_e4m3fn):
        with pytest.raises(TypeError, match="must be an NVFP4Tensor"):
            from_torchao(tensor)
    with pytest.raises(ValueError, match="block_size=16"):
        from_torchao(mx.to_mx(x, torch.float4_e2m1fn_x2, 16))
    with pytest.raises(ValueError, match="per row"):
        to_torchao(oracle.random_fp4(0, (8, 64), "nvfp4", "row")[0])
