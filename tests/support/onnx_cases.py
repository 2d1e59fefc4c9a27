"""The onnx package's own node cases, for every operator that we claim.

Run as a program, it prints the share of all the cases that passes.
"""

import copy
import re
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from packaging.version import Version

import tunebench
from support.onnx_models import on_the_emulator
from tunebench.errors import TunebenchError, UnknownArchitectureError
from tunebench.frontends import open_network
from tunebench.frontends.onnx.operators import OPERATORS
from tunebench.frontends.onnx.translation import OLDEST_OPSET

IS_OLD = Version(onnx.__version__) < Version("1.24")
BFLOAT16_RTOL = 2**-6
"""As in the package's own runner."""


@cache
def cases_by_operator():
    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases(None):
            first, *others = case.model.graph.node
            if not others and first.op_type in OPERATORS and not _is_withdrawn(case):
                found[first.op_type] += [case, *_in_float32(case)]
    return found


def _is_withdrawn(case):
    """ONNX 1.24 corrected these to what ONNX Runtime and PyTorch give."""
    return IS_OLD and re.fullmatch(r"test_resize_downsample_scales_\w+_align_corners", case.name)


def _in_float32(case):
    """Products of doubles are declined, and some operators have no other cases."""
    given, wanted = case.data_sets[0]
    if getattr(given[0] if given else None, "dtype", None) == np.float64 and not re.search(
        "cast|near_negative_one", case.name
    ):
        model = copy.deepcopy(case.model)
        for port in (*model.graph.input, *model.graph.output):
            if port.type.tensor_type.elem_type == TensorProto.DOUBLE:
                port.type.tensor_type.elem_type = TensorProto.FLOAT
        given = [x.astype(np.float32) if x.dtype == np.float64 else x for x in given]
        yield replace(case, model=model, data_sets=[(given, wanted)])


def _as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def _as_a_model(case, weights):
    """Its last inputs become `weights`."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    for info, values in zip(graph.input[len(graph.input) - len(weights) :], weights, strict=True):
        graph.initializer.append(numpy_helper.from_array(np.asarray(values), info.name))
    return model


def _compare(found, case):
    outputs = list(found.values()) if isinstance(found, dict) else [found]
    for actual, expected in zip(outputs, map(_as_array, case.data_sets[0][1]), strict=True):
        assert actual.shape == (expected.shape or (1,)), case.name
        if expected.dtype.kind in "biu":
            wanted_as = expected.reshape(actual.shape)
            np.testing.assert_array_equal(actual, wanted_as, case.name, strict=True)
        rtol = BFLOAT16_RTOL if expected.dtype.name == "bfloat16" else case.rtol
        tolerance = {"rtol": rtol, "atol": max(case.atol, 1e-6), "err_msg": case.name}
        rounded = actual.astype(np.float16) if expected.dtype == np.float16 else actual
        np.testing.assert_allclose(rounded, expected.astype(float), **tolerance)


def check_operator(operator, path, backend, most=None):
    """Each case passes or is declined by name, with all its inputs open and with only the first.

    It stops once `most` have passed. The backend may be the `emulator`.
    """
    if IS_OLD and not cases_by_operator()[operator]:
        pytest.skip(f"onnx {onnx.__version__} has no case of {operator}")
    passed = 0
    for case in cases_by_operator()[operator]:
        given = list(map(_as_array, case.data_sets[0][0]))
        for count in {1, len(given)}:
            model = _as_a_model(case, given[count:])
            model.opset_import[0].version = max(OLDEST_OPSET, model.opset_import[0].version)
            onnx.save(model, path)
            try:
                loaded = tunebench.load(path, backend="cpu" if backend == "emulator" else backend)
            except UnknownArchitectureError as error:
                named = operator, "an output of", "The input", "an empty input, with no other"
                assert any(each in str(error).replace(str(path), "") for each in named), error
                continue
            loaded = on_the_emulator(path, "fp32") if backend == "emulator" else loaded
            _compare(loaded(*given[:count]), case)
            if (passed := passed + 1) == most:
                return passed
    assert passed, f"no case of {operator} ran"
    return passed


def outcome_of(case, path):
    """On `cpu`, with no help from ONNX Runtime or a tail."""
    given = list(map(_as_array, case.data_sets[0][0]))
    for count, outcome in ((len(given), "passes as it is"), (1, "passes with constant arguments")):
        if not all(isinstance(x, np.ndarray | np.generic) for x in given):
            break
        onnx.save(_as_a_model(case, given[count:]), path)
        try:
            graph = open_network(str(path)).graph()
            if not (graph.unsupported or graph.tail):
                _compare(tunebench.load(path, backend="cpu")(*given[:count]), case)
                return outcome
        except TunebenchError:
            continue
        except AssertionError:
            return f"differs: {case.name}"
    return "is refused"


if __name__ == "__main__":
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
        outcomes = Counter(outcome_of(case, Path(folder, "case.onnx")) for case in cases)
    print(f"{len(cases)} node cases of ONNX {onnx.__version__}")
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {count / len(cases):6.1%}  {outcome}")
