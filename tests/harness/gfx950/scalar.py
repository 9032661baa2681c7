"""The scalar unit. Operands are Python integers, signed or not as the instruction's name says."""

import operator
import re

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "gt", "ge", "lt", "le", "ne")}
COMPARISONS["lg"] = operator.ne
_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda x, y: x & ~y,
    "orn2": lambda x, y: x | ~y,
    "not": operator.invert,
    "abs": abs,
}
_KEEPS_SCC = {"mov": int, "mul": operator.mul, "mul_hi": lambda x, y: x * y >> 32}


def _as(kind, bits, value):
    value %= 1 << bits
    return value - (value >> bits - 1 << bits) if kind == "i" else value


def is_taken(wave, name):
    condition = name.rpartition("_")[2]
    if condition in ("branch", "scc0", "scc1"):
        return condition == "branch" or wave.scc == (condition == "scc1")
    register, test = re.fullmatch("(exec|vcc)(n?z)", condition).groups()
    return bool(wave.scalar(register)) == (test == "nz")


def execute(wave, name, operands, options):
    op, kind, bits = re.fullmatch(r"s_(\w+)_([biu])(\d+)", name).groups()
    values = [_as(kind, int(bits), wave.scalar(x)) for x in operands]
    if re.match("(mov|add|mul|cmp)k", op):  # Its immediate has 16 bits.
        values[1], op = _as(kind, 16, values[1]), op[:3] + op[4:]
        values = values if op.startswith(("mov", "cmp")) else [0, *values]
    if op.startswith("cmp_"):
        wave.scc = COMPARISONS[op[4:]](*values)
    elif op.startswith("bitcmp"):
        wave.scc = values[0] >> values[1] % int(bits) & 1 == int(op[-1])
    elif op.endswith("_saveexec"):
        before = wave.scalar("exec")
        wave.write("exec", _LOGIC[op.removesuffix("_saveexec")](values[1], before))
        wave.write(operands[0], before)
        wave.scc = bool(wave.scalar("exec"))
    else:
        result, wave.scc = _arithmetic(op, kind, int(bits), wave.scc, *values[1:])
        wave.write(operands[0], result)


def _arithmetic(op, kind, bits, scc, *values):
    """The result, and the new value of SCC."""
    x, y = values[0], values[-1]
    if op in _KEEPS_SCC:
        return _KEEPS_SCC[op](*values), scc
    if op == "cselect":
        return x if scc else y, scc
    if op in ("min", "max"):
        return (min(x, y), x < y) if op == "min" else (max(x, y), x > y)
    if op in ("add", "addc", "sub", "subb") or op.endswith("_add"):
        x <<= int(op[4]) if op.startswith("lshl") else 0
        y += scc and op in ("addc", "subb")
        result = x - y if op.startswith("sub") else x + y
        return result, result != _as(kind, bits, result)
    if op == "bfe":
        result = _as(kind, y >> 16 & 127, x >> y % bits)
    elif op in ("lshl", "lshr", "ashr"):
        result = x << y % bits if op == "lshl" else x >> y % bits
    else:
        result = _LOGIC[op](*values)
    return result, bool(result % (1 << bits))
