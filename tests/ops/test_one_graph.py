"""Many calls as the nodes of one graph: they share scratch, and each kernel starts while another's still runs.

Making a session takes seconds under compute-sanitizer, so this is also how it gets through the whole case table.
"""

import onnx.compose
import pytest

from tests.ops.backends import GPU_TARGETS, Run, on
from tests.ops.bad_calls import BAD_VALUES
from tests.ops.cases import CASES, LARGE_CASES
from tests.ops.inputs import prepared
from tests.ops.tolerance import assert_matches

GRAPHS = 12


class Part:
    """One call's share of a session's binding. It stands in for both."""

    def __init__(self, binding, prefix):
        self.binding, self.prefix = binding, prefix

    def io_binding(self):
        return self

    def bind_input(self, name, *tensor):
        self.binding.bind_input(self.prefix + name, *tensor)

    def bind_output(self, name, *tensor):
        self.binding.bind_output(self.prefix + name, *tensor)


def run_together(target, calls):
    """`calls` are pairs of a call and its expected outputs. Returns the outputs of each."""
    model, *others = (onnx.compose.add_prefix(call.model(), f"{i}/") for i, (call, _) in enumerate(calls))
    for other in others:
        model.graph.MergeFrom(other.graph)
    session = target.session(model)
    binding = session.io_binding()
    runs = [Run(target, *each, Part(binding, f"{i}/")) for i, each in enumerate(calls)]
    target.memory.synchronize()
    session.run_with_iobinding(binding)
    target.memory.synchronize()
    return [run.results() for run in runs]


@on(GPU_TARGETS)
@pytest.mark.parametrize("graph", range(GRAPHS))
def test_cases_are_right_among_calls_with_wrong_values(graph, target):
    cases = [*CASES.values(), *LARGE_CASES][graph::GRAPHS]
    calls = [prepared(case, target.dtype) for case in cases]
    for bad in list(BAD_VALUES.values())[graph::GRAPHS]:
        valid, expected = prepared(bad.case, target.dtype)
        calls.append((bad.spoil(valid), expected))
    for case, (call, expected), results in zip(cases, calls, run_together(target, calls), strict=False):
        assert_matches(call, results, expected, target.precision, f"{case.name} {target}")
