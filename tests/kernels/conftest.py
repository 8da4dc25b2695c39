import dataclasses
import functools
import os

import pytest
import torch

from inspan.kernels.toolchain import HAS_TRITON, tl


@pytest.fixture(autouse=True)
def _repeatable_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _interpreter_without_idle_work():
    """Triton's interpreter spends about half of its time on things that change no result."""
    if not HAS_TRITON or os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    # It looks for integer overflows, and drops what it finds unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches triton.language again at each call of a @jit function. Once a launch is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def languages(function):
        return frozenset(v for v in function.__globals__.values() if v is tl or v is tl.core)

    def patch_once(function):
        if languages(function) in patched:
            return None
        patched.add(languages(function))
        return patch(function)

    def launch_afresh(*args, **constants):
        patched.clear()
        try:
            return launch(*args, **constants)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh

    # It builds its table of dtypes at each look into it.
    np_dtype, np_dtypes = interpreter._get_np_dtype, {}

    def remembered_np_dtype(dtype):
        if dtype.name not in np_dtypes:
            np_dtypes[dtype.name] = np_dtype(dtype)
        return np_dtypes[dtype.name]

    interpreter._get_np_dtype = remembered_np_dtype

    # It makes and names a type for the shape of each value, and there are few shapes.
    if not (type_of := getattr(tl.core, "_type_for_tuple_values", None)):
        return
    type_of_shape = functools.cache(type_of)

    def remembered_type_of(values, fields=None):
        sizes = tuple([v.value if type(v) is tl.constexpr else v for v in values])
        is_shape = not fields and {int}.issuperset(map(type, sizes))
        return type_of_shape(sizes) if is_shape else type_of(values, fields)

    tl.core._type_for_tuple_values = remembered_type_of
