"""Every primitive on edge values, and random programs, exported and run in ONNX Runtime."""

import dataclasses

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from support import sweep_cases
from support.edges import DTYPES, identical, ulps, widened
from support.exporting import Exported
from support.oracles import EXACT
from support.programs.program import Program
from support.programs.scope import COMPILED
from support.programs.shrinking import shrunk
from support.programs.writer import generated
from support.sweep import applied

import rabbet as rb
import rabbet.onnx
from rabbet.base import dtypes

# The primitives that have no translation, for some dtypes or for all.
REFUSED = {"bitcast", "nextafter", "threefry", "fourier", "make_complex"}
REFUSED |= {"solve", "cholesky", "cofactors", "det", "slogdet", "pinv", "qr"}
REFUSED |= {"eig", "eigh", "eigvalsh", "svd", "svdvals", "solve_triangular"}
REFUSED |= {"first_occurrence"}
NEVER_TRACED = {"nan_search", "jitted_call", "blocks"}


def fed(x):
    """NumPy's bfloat16 cannot be handed to ONNX Runtime, so it crosses as float32."""
    return x.astype("float32") if x.dtype == rb.bfloat16 else x


def in_onnx_runtime(path, function, *specs):
    """A function of a list of arrays, exported."""

    def crossing(*arrays):
        return list(map(fed, function(*[x.astype(s.dtype) for x, s in zip(arrays, specs)])))

    wide = [rb.Spec(spec.shape, fed(np.empty(0, spec.dtype)).dtype) for spec in specs]
    exported = Exported(path, crossing, *wide)
    return lambda *arrays: exported(*[fed(np.asarray(x)) for x in arrays])


def leniently(case):
    """ONNX Runtime's Where loses the sign of zero, and its functions have its own accuracy."""
    rounds = case.accepts is not None and case.name not in EXACT

    def accepts(result):
        right = identical(result, case.expected, signed_zeros=False)
        if rounds and result.dtype in dtypes.FLOAT:
            right |= ulps(result, widened(case.expected), floor=1) <= 8
        if case.name == "cast" and result.dtype in dtypes.HALF:  # It goes by way of float32.
            right |= identical(result, case.operands[0].astype("float32").astype(result.dtype))
        if case.name == "tan":  # At the pole, its float64 cosine is 0.
            right |= abs(case.expected) > 1e15
        return right

    return case._replace(accepts=accepts)


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(x, id=x.name, marks=() if x.name in ("float32", "int32") else pytest.mark.full)
        for x in DTYPES
        if x not in dtypes.COMPLEX
    ],
)
def test_a_primitive_gives_our_answer_for_edge_values_or_is_refused(tmp_path, dtype):
    faults = []
    for case in sweep_cases.cases(dtype):
        if case.name in NEVER_TRACED:
            continue
        specs = [rb.Spec(x.shape, x.dtype) for x in case.operands]
        try:
            run = in_onnx_runtime(tmp_path / "a", lambda *xs, c=case: [applied(c, xs)], *specs)
        except rb.TraceError:
            assert case.name in REFUSED or case.expected.dtype in dtypes.COMPLEX
            continue
        with np.errstate(all="ignore"):
            (result,) = run(*case.operands)
            result = result.astype(rb.bfloat16) if case.expected.dtype == rb.bfloat16 else result
        faults.append(leniently(case).fault(result))
    assert faults and not any(faults), "\n".join(filter(None, faults))


@dataclasses.dataclass
class ExportedProgram(Program):
    """Called once, and with its arguments copied, since a file writes to nothing."""

    path: object = None

    def _exported(self):
        arrays = [self.inputs[name] for name in self._having(None)]
        function = self._function({}, COMPILED)
        specs = [rb.Spec(self._resized(x.shape, "n"), x.dtype) for x in arrays]
        return in_onnx_runtime(self.path, lambda *xs: function(*[x.copy() for x in xs]), *specs)

    def fault(self, device="cpu"):
        try:
            run = self._exported()
            for inputs, expected in self.cases:
                arrays = [inputs[name] for name in self._having(None)]
                try:
                    results = run(*arrays) if expected else ()
                except (Fail, InvalidArgument):
                    if all(x.size for x in arrays):
                        raise
                    continue  # Some of ONNX Runtime's operators take no empty array.
                for name, got in zip(self.outputs, results):
                    got = got.astype(rb.bfloat16) if expected[name].dtype == rb.bfloat16 else got
                    if not self._agrees(name, got, expected[name], inputs):
                        return f"{name} differs"
        except Exception as error:
            refused = isinstance(error, rb.TraceError) and "cannot export" in str(error)
            return "refused" if refused else f"{type(error).__name__}: {error}"
        return None


@pytest.mark.full
@pytest.mark.parametrize("start", range(0, 1000, 100))
def test_random_programs_give_eager_results_in_onnx_runtime(tmp_path, start):
    refused = 0
    for seed in range(start, start + 100):
        made = generated(seed)
        # On a CPU it skips float16's roundings. Seed 885 has a third derivative of a saturated
        # tanh, which turns on the last bit of that.
        if seed == 885 or "float16" in str(made).replace("bfloat16", ""):
            continue
        roles = {name: role for name, role in made.roles.items() if role == "constant"}
        parts = (
            made.inputs,
            made.lines,
            made.outputs or [*made.inputs],
            made.exact,
            roles,
            made.named,
        )
        program = ExportedProgram(*parts, path=tmp_path / "a.onnx")
        if (fault := program.fault()) == "refused":
            refused += 1
        elif fault:
            program = shrunk(program)
            raise AssertionError(f"seed {seed}: {program.fault()}\n{program}")
    assert refused < 30
