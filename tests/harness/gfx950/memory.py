"""Loads and stores, of global memory and of LDS."""

import re

import numpy as np

from harness.gfx950.wave import LANES, place

_BYTES = {"byte": 1, "ubyte": 1, "u8": 1, "b8": 1, "short": 2, "ushort": 2, "u16": 2, "b16": 2}
_BYTES |= {"dword": 4, "b32": 4, "b64": 8, "b96": 12, "b128": 16}
_BYTES |= {f"dwordx{n}": 4 * n for n in (2, 3, 4, 8, 16)}


def _locate(arrays, addresses, size):
    """The one array that holds all these accesses, and the index of each of their bytes."""
    for start, array in arrays:
        offsets = addresses.astype(np.int64) - start
        if ((offsets >= 0) & (offsets + size <= array.size)).all():
            return array, offsets[:, None] + np.arange(size)
    raise AssertionError("an access is outside every buffer")


def _load(arrays, addresses, size, live):
    array, index = _locate(arrays, addresses[live], size)
    found = np.zeros((64, -(-size // 4) * 4), np.uint8)
    found[live, :size] = array[index]
    return found.view(np.uint32).T


def _store(arrays, addresses, size, live, words):
    array, index = _locate(arrays, addresses[live], size)
    array[index] = np.ascontiguousarray(words.T).view(np.uint8)[live, :size]


def execute(wave, name, operands, options):
    if name == "ds_bpermute_b32":
        lanes = (wave.words(operands[1])[0] + options.get("offset", 0)) // 4 % 64
        return wave.write_words(operands[0], wave.words(operands[2])[:, lanes])
    if name == "ds_read_b64_tr_b16":  # Each 16 lanes read a 4 x 16 matrix, and get a column each.
        execute(wave, "ds_read_b64", operands, options)
        rows = np.ascontiguousarray(wave.words(operands[0]).T).view(np.uint16).reshape(4, 4, 16)
        return wave.write_words(operands[0], rows.mT.reshape(64, 4).view(np.uint32).T)
    form = r"(s|ds|global|buffer)_(load_lds|load|store|read|write)(2|2st64)?_([a-z0-9]+)(_d16_hi)?"
    space, action, pair, kind, high = re.fullmatch(form, name).groups()
    size, offset, live = _BYTES[kind], options.get("offset", 0), wave.active
    lds, arrays = [(0, wave.lds)], [(x.ctypes.data, x) for x in wave.buffers.bytes.values()]
    is_load = action in ("load", "read")

    if space == "s":
        address = wave.scalar(operands[1]) + wave.scalar(operands[2]) + offset
        array, index = _locate(arrays, np.uint64([address % 2**64]), size)
        return wave.write(operands[0], int.from_bytes(array[index].tobytes(), "little"))
    if space == "buffer":  # Lanes beyond the descriptor's size read zero, and write nothing.
        assert operands[3:] == ["0", "offen"]
        descriptor, within = wave.scalar(operands[2]), wave.lanes(operands[1]) + np.uint64(offset)
        live = live & (within < (descriptor >> 64) % 2**32)
        addresses = [within + np.uint64(descriptor % 2**48)]
    elif space == "global":
        base = 0 if operands[-1] == "off" else wave.scalar(operands[-1])
        addresses = [wave.lanes(operands[is_load]) + np.uint64((base + offset) % 2**64)]
    else:
        step = size * (64 if pair == "2st64" else 1)
        offsets = [options.get(f"offset{i}", 0) * step for i in (0, 1)] if pair else [offset]
        arrays, addresses = lds, [wave.words(operands[is_load])[0] + np.uint32(n) for n in offsets]

    if action == "load_lds":  # The lanes' values are stored consecutively, from address M0.
        targets = wave.scalar("m0") % 2**18 + offset + LANES * size
        return _store(lds, targets, size, live, _load(arrays, addresses[0], size, live))
    if is_load:
        assert not high and place(operands[0])[0]
        found = [_load(arrays, at, size, live) for at in addresses]
        return wave.write_words(operands[0], np.concatenate(found))
    for at, source in zip(addresses, operands[space != "buffer" :], strict=False):
        _store(arrays, at, size, live, wave.words(source) >> 16 * bool(high))
    return None
