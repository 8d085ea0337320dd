// ort_attention._native: the operator tables, what was built, and the probes of the machine's limits.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/operator.h"
#include "cpu/backend.h"
#include "cpu/limits.h"

namespace py = pybind11;

namespace {

std::vector<std::string> Names(const std::vector<oa::Slot>& slots) {
  std::vector<std::string> names;
  for (const oa::Slot& slot : slots) names.emplace_back(slot.name);
  return names;
}

py::dict Operators() {
  py::dict operators;
  for (const oa::OperatorSchema* schema : oa::AllSchemas()) {
    operators[schema->name] =
        py::dict(py::arg("inputs") = Names(schema->inputs), py::arg("outputs") = Names(schema->outputs),
                 py::arg("attributes") = schema->attributes);
  }
  return operators;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  const std::string cuda_architectures = OA_CUDA_ARCHITECTURES;
  std::vector<std::string> backends = {"cpu"};
  if (!cuda_architectures.empty()) backends.emplace_back("cuda");
  module.attr("version") = OA_VERSION;
  module.attr("backends") = backends;
  module.attr("cuda_architectures") = cuda_architectures;
  module.def("operators", &Operators);
  module.def("cpu_isas", &oa::cpu::AvailableIsas);

  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("measure_fma", &oa::cpu::MeasureFma, py::arg("isa"), py::arg("threads"), unlocked);
  module.def("measure_read", &oa::cpu::MeasureRead, py::arg("bytes"), py::arg("threads"), unlocked);
  module.def("measure_copy", &oa::cpu::MeasureCopy, py::arg("bytes"), py::arg("threads"), unlocked);
}
