"""The tensors that together hold one quantised matrix, checked against each other."""

import math
from dataclasses import dataclass, replace

import msgspec

from inspan.checkpoint.files import damaged
from inspan.checkpoint.ggml import BLOCKS
from inspan.checkpoint.tensors import FLOAT_TYPES, StoredTensor, Tensors
from inspan.core.errors import Cause, InspanError
from inspan.core.model.quantisation import Rule, Scheme

_WORD_BITS = 32
_BYTES_OF_PAIRS = [("weight", "U8", 2), ("weight_packed", "U8", 2)]
# For each format: the names, types and numbers of dimensions that its tensor of codes may have.
_CODES = {
    "fp8": [("weight", "F8_E4M3", 2)],
    "int8": [("weight", "I8", 2)],
    "awq": [("qweight", "I32", 2)],
    "gptq": [("qweight", "I32", 2)],
    "gptq_v2": [("qweight", "I32", 2)],
    "packed": [("weight_packed", "I32", 2)],
    "mxfp4": [("weight_blocks", "U8", 3), *_BYTES_OF_PAIRS],
    "nvfp4": _BYTES_OF_PAIRS,
}
_CODE_NAMES = tuple(dict.fromkeys(name for own in _CODES.values() for name, _, _ in own))
_GLOBAL_SCALES = ["weight_scale_2", "weight_global_scale"]  # a factor, and a divisor
MATRIX_TENSORS = (
    *_CODE_NAMES,
    *_GLOBAL_SCALES,
    *("scales", "qzeros", "weight_scales", "weight_scale_inv"),
)


@dataclass(frozen=True)
class StoredMatrix:
    """Without a `rule`, the codes have a GGML type and hold their own scales."""

    rule: Rule | None
    shape: tuple[int, ...]
    codes: StoredTensor
    scales: StoredTensor | None = None
    zeros: StoredTensor | None = None
    groups: StoredTensor | None = None  # each column's
    input_scale: StoredTensor | None = None
    global_scale: StoredTensor | None = None  # NVFP4's, beside those of its groups
    divides: bool = False  # by `global_scale`


def check_matrices(scheme: Scheme | None, tensors: Tensors) -> None:
    for name in tensors:
        module, _, last = name.rpartition(".")
        if last in _CODE_NAMES:
            find_matrix(scheme, tensors, module)


def find_matrix(scheme: Scheme | None, tensors: Tensors, module: str) -> StoredMatrix | None:
    """None, unless the module is stored quantised. The tensors say so, not the config's lists."""
    last = next((last for last in _CODE_NAMES if f"{module}.{last}" in tensors), None)
    if last is None or (codes := tensors[f"{module}.{last}"]).dtype in FLOAT_TYPES:
        return None
    if codes.dtype in BLOCKS:
        return StoredMatrix(None, codes.shape, codes)
    stored = (last, codes.dtype, len(codes.shape))
    known = scheme.rules if scheme and not scheme.while_loading and codes.size else ()
    rules = [rule for rule in known if stored in _CODES[rule.format]]
    if len(rules) > 1:
        rules.sort(key=lambda rule: (not rule.names(module), bool(rule.targets)))
    problems = []
    for rule in rules:
        try:
            return _Module(tensors, module, codes).matrix(rule)
        except InspanError as problem:
            problems.append(problem)
    if problems:
        raise problems[0]
    raise InspanError(
        Cause.DTYPE_UNSUPPORTED,
        f"{module}.{last} in {codes.path} has the type {codes.dtype} and the shape "
        f"{list(codes.shape)}, and config.json names no scheme that stores weights so.",
        "Use the config.json that came with these weights, or the model's 16-bit checkpoint.",
    )


@dataclass(frozen=True)
class _Module:
    tensors: Tensors
    name: str
    codes: StoredTensor

    def matrix(self, rule: Rule) -> StoredMatrix:
        if rule.format in ("fp8", "int8"):
            return self._bytes(rule)
        if rule.format in ("mxfp4", "nvfp4") and len(self.codes.shape) == 2:
            return self._fp4(rule)
        if rule.format == "mxfp4":
            rows, blocks, _ = self.codes.shape
            self._tensor(["weight_blocks"], "U8", (rows, blocks, 16))
            scales = self._tensor(["weight_scales"], "U8", (rows, blocks))
            return StoredMatrix(rule, (rows, blocks * rule.group), self.codes, scales)
        return self._packed(rule) if rule.format == "packed" else self._transposed(rule)

    def _fp4(self, rule: Rule) -> StoredMatrix:
        rows, columns = shape = self.codes.shape[0], 2 * self.codes.shape[1]
        if columns % rule.group:
            problem = f"gives {self.name} {columns} columns, in groups of {rule.group}"
            raise damaged(self.codes.path, problem)
        kind = "U8" if rule.format == "mxfp4" else "F8_E4M3"
        scales = self._tensor(["weight_scale"], kind, (rows, columns // rule.group))
        if rule.format == "mxfp4":
            return StoredMatrix(rule, shape, self.codes, scales)
        whole = self._tensor(_GLOBAL_SCALES, None, (), (1,))
        divides = f"{self.name}.{_GLOBAL_SCALES[0]}" not in self.tensors
        return StoredMatrix(rule, shape, self.codes, scales, global_scale=whole, divides=divides)

    def _bytes(self, rule: Rule) -> StoredMatrix:
        scales, rule = self._scales(["weight_scale", "weight_scale_inv"], rule, self.codes.shape)
        inputs = None
        if rule.static_inputs:
            inputs = self._tensor(["input_scale", "activation_scale"], None, (), (1,), (1, 1))
        groups = self._groups("weight_g_idx", rule, self.codes.shape[1])
        return StoredMatrix(rule, self.codes.shape, self.codes, scales, None, groups, inputs)

    def _packed(self, rule: Rule) -> StoredMatrix:
        each = _WORD_BITS // rule.bits
        rows, columns = self.codes.shape[0], self.codes.shape[1] * each
        scales, rule = self._scales(["weight_scale"], rule, (rows, columns))
        zeros = None
        # The rule may be another module's. A symmetric one's zeros, if saved, are not packed.
        stored = self.tensors.get(f"{self.name}.weight_zero_point")
        if not rule.symmetric or (stored and stored.dtype == "I32"):
            rule = msgspec.structs.replace(rule, symmetric=False)
            shape = (math.ceil(rows / each), scales.shape[1])
            zeros = self._tensor(["weight_zero_point"], "I32", shape)
        groups = self._groups("weight_g_idx", rule, columns)
        return StoredMatrix(rule, (rows, columns), self.codes, scales, zeros, groups)

    def _transposed(self, rule: Rule) -> StoredMatrix:
        """AWQ and GPTQ store a row for each input, and pack words along different sides."""
        each, (columns, rows) = _WORD_BITS // rule.bits, self.codes.shape
        rows, columns = (rows * each, columns) if rule.format == "awq" else (rows, columns * each)
        blocks = math.ceil(columns / (rule.group or columns))
        scales = self._tensor(["scales"], None, (blocks, rows))
        zeros = self._tensor(["qzeros"], "I32", (blocks, math.ceil(rows / each)))
        groups = self._groups("g_idx", rule, columns)
        return StoredMatrix(rule, (rows, columns), self.codes, scales, zeros, groups)

    def _groups(self, name: str, rule: Rule, columns: int) -> StoredTensor | None:
        if rule.group and (rule.act_order or f"{self.name}.{name}" in self.tensors):
            return self._tensor([name], "I32", (columns,))
        return None

    def _scales(
        self, names: list[str], rule: Rule, shape: tuple[int, ...]
    ) -> tuple[StoredTensor, Rule]:
        """As a matrix. Only its shape tells one scale for all rows from one for each."""
        rows, columns = shape
        grid = (math.ceil(rows / rule.group_rows), math.ceil(columns / (rule.group or columns)))
        if rule.group:
            return self._tensor(names, None, grid), rule
        scales = self._tensor(names, None, grid, (rows,), (), (1,), (1, 1))
        count = math.prod(scales.shape)
        scales = replace(scales, shape=(count, 1), strides=None)
        return scales, msgspec.structs.replace(rule, group_rows=rows // count)

    def _tensor(
        self, names: list[str], dtype: str | None, *shapes: tuple[int, ...]
    ) -> StoredTensor:
        """Under any of its names, in any of the shapes. A type of None is any float."""
        fix = "Check that config.json and the weights are of the same model."
        full_names = [f"{self.name}.{name}" for name in names]
        name = next((name for name in full_names if name in self.tensors), None)
        if name is None:
            raise damaged(self.codes.path, f"has no tensor {' or '.join(full_names)}", fix)
        tensor, dtypes = self.tensors[name], [dtype] if dtype else list(FLOAT_TYPES)
        if tensor.dtype not in dtypes or tensor.shape not in shapes:
            held = f"{tensor.dtype} {list(tensor.shape)}"
            needed = f"{' or '.join(dtypes)} {list(shapes[0])}"
            raise damaged(tensor.path, f"holds {name} as {held}, where it must be {needed}", fix)
        return tensor
