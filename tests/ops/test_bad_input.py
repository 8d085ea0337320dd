"""Bad input is refused by name before anything is written, or on a GPU gives NaN. The session works afterwards."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.ops import bad_calls, memory, reference
from tests.ops.backends import CPU, EACH_BACKEND, EACH_DEVICE, Run, gpu_only, on
from tests.ops.bad_calls import BAD_VALUES, INT_MAX, INT_MIN, REFUSED, REFUSED_ON_THE_HOST
from tests.ops.call import PAGED
from tests.ops.inputs import prepared
from tests.ops.tolerance import PRECISIONS, assert_matches, mismatch


def assert_refused(bad, target):
    valid, expected = prepared(bad.case, target.dtype)
    call, run = bad.spoil(valid), None
    with pytest.raises(Exception, match=call.op) as refusal:
        run = Run(target, call, expected)
        run.launch()
    message = str(refusal.value).rpartition(f"{call.op}: ")[2]
    assert all(word in message for word in bad.words.split("|")), str(refusal.value)
    if run is None:  # refused when the session was created
        return
    assert not run.changed_inputs()
    untouched = [result for name, result in run.results().items() if run.outputs[name] not in run.inputs.values()]
    assert all((memory.as_bytes(result) == memory.GUARD_BYTE).all() for result in untouched)
    if call.model() == valid.model():
        target.check(valid, expected, session=run.session)


@on(EACH_DEVICE)
@pytest.mark.parametrize("name", REFUSED)
def test_wrong_shape_type_or_attribute(name, target):
    assert_refused(REFUSED[name], target)


@pytest.mark.parametrize("name", BAD_VALUES | REFUSED_ON_THE_HOST)
def test_wrong_value_on_the_host(name):
    assert_refused((BAD_VALUES | REFUSED_ON_THE_HOST)[name], CPU)


@on(gpu_only(EACH_BACKEND))
@pytest.mark.parametrize("name", BAD_VALUES)
def test_wrong_value_on_the_device_gives_nan(name, target):
    bad = BAD_VALUES[name]
    valid, expected = prepared(bad.case, target.dtype)
    run = Run(target, bad.spoil(valid), expected)
    wanted = expected["output"]
    run.outputs["output"].write(np.full(wanted.value.shape, 1000, target.dtype))  # the usual poison would pass for NaN
    output = run.execute()["output"]
    is_nan = np.isnan(output.astype(np.float32))
    assert is_nan[bad.nan].all(), f"{name} {target}: {(~is_nan[bad.nan]).sum()} numbers where NaN is due"
    assert bad.right is None or not is_nan[bad.right].any(), f"{name} {target}: NaN spread to another entry"
    # Whatever is not NaN must be right.
    rest = wanted._replace(magnitude=np.where(is_nan, np.inf, wanted.magnitude))
    assert not mismatch("output", output, rest, target.precision)
    target.check(valid, expected, name, run.session)


VALID = [
    getattr(bad_calls, name)
    for name in (
        "ROTARY",
        "START",
        "ANGLES",
        "CHUNK",
        "OPTIONS",
        "RAGGED",
        "SLIDING",
        "INT8",
        "SPARSE",
        "PAGED",
        "SLOTS",
        "MASKS",
        "VARLEN",
        "NORM",
        "GATED",
    )
]
ODD_INTEGERS = st.one_of(st.integers(-2, 70), st.sampled_from([INT_MIN, 2**30, INT_MAX - 1, INT_MAX]))
ODD_ATTRIBUTES = ("causal", "local_window_size", "sliding_window_cache", "do_rotary", "rotary_embedding_dim")


@st.composite
def spoiled(draw, call):
    """One change to a value, a shape, a type, the set of inputs or an attribute."""
    kind = draw(
        st.sampled_from(["value", "value", "value", "dimension", "dimension", "rank", "type", "drop", "attribute"])
    )
    if kind == "attribute":
        return call.with_attributes(**{draw(st.sampled_from([*call.attributes, *ODD_ATTRIBUTES])): draw(ODD_INTEGERS)})
    if kind == "drop" and len(call.inputs) == 1:
        return call
    integers = [name for name, x in call.inputs.items() if x.dtype in (np.int32, np.int64) and x.size]
    name = draw(st.sampled_from(integers if kind == "value" and integers else list(call.inputs)[kind == "drop" :]))
    array = call.inputs[name].copy()
    if kind == "value" and integers:
        array.flat[draw(st.integers(0, array.size - 1))] = draw(ODD_INTEGERS)
    elif kind == "dimension" and array.ndim:
        # The same change to every input that has this length keeps more calls valid, and so reaches deeper.
        old = draw(st.sampled_from(array.shape))
        new = draw(st.sampled_from([0, 1, max(old - 1, 0), old + 1, 2 * old]))
        others = call.inputs if draw(st.booleans()) else {name: array}
        return call.with_inputs(
            **{k: np.resize(x, [new if n == old else n for n in x.shape]) for k, x in others.items()}
        )
    elif kind == "rank":
        array = np.resize(array, draw(st.lists(st.integers(0, 4), max_size=5)))
    elif kind == "type":
        array = array.astype(draw(st.sampled_from([np.float16, np.float64, np.int8, np.int32, np.int64, np.bool_])))
    return call.with_inputs(**{name: None if kind == "drop" else array})


@on(EACH_DEVICE)
def test_no_input_crashes_and_what_is_accepted_is_right(target):
    @settings(
        max_examples=150 if target.on_gpu else 500,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def attempt(data):
        call = replace(data.draw(st.sampled_from(VALID)).call(target.dtype), in_place=False)
        for _ in range(data.draw(st.integers(1, 2))):
            call = data.draw(spoiled(call))
        try:
            run = Run(target, call, expected={})
            run.launch()
            results = dict(zip(call.outputs, run.binding.copy_outputs_to_cpu(), strict=True))
        except Exception as refusal:
            assert "ONNXRuntimeError" in str(refusal) or call.op in str(refusal)
            results = None
        target.memory.synchronize()  # reports an access out of bounds
        # Only the host checks values, and a spoiled block table may send two tokens to one slot.
        if results and results["output"].size and not target.on_gpu and call.op != PAGED:
            precision = next(precision for precision in PRECISIONS if precision.dtype == call.dtype)
            assert_matches(call, results, reference.evaluate(call), precision)

    attempt()
