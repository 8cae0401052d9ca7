// The native half of the Python package: arrays in and out, and one call to pipeline/.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "converter/numpy.h"
#include "graph/error.h"
#include "pipeline/job_files.h"
#include "pipeline/options.h"
#include "runtime_min/threads.h"

namespace bitfold {
namespace {

namespace py = pybind11;

// Names and C-contiguous arrays.
using ArraySample = std::vector<std::pair<std::string, py::array>>;

py::dtype numpy_type(DType dtype) { return py::dtype(std::string(to_string(dtype))); }

// A copy, because kernels read a little past the end of a tensor.
Tensor tensor_from(const py::array& array) {
  static constexpr DType kTypes[] = {DType::F32, DType::I64, DType::I32, DType::F64, DType::U8, DType::I8, DType::Bool};
  require((array.flags() & py::array::c_style) != 0, "the array is not contiguous");
  for (const DType dtype : kTypes) {
    if (!array.dtype().equal(numpy_type(dtype))) continue;
    return Tensor::copy_of(dtype, Shape(array.shape(), array.shape() + array.ndim()),
                           {static_cast<const std::byte*>(array.data()), static_cast<size_t>(array.nbytes())});
  }
  fail("an array holds {}, and only numbers are accepted", std::string(py::str(array.dtype())));
}

// A copy, because an output may be a view of the model's read-only weights.
py::array array_from(const Tensor& tensor) { return {numpy_type(tensor.dtype()), tensor.shape(), tensor.data<void>()}; }

NamedSample sample_from(const ArraySample& arrays) {
  NamedSample sample;
  for (const auto& [name, array] : arrays) sample.push_back({name, tensor_from(array)});
  return sample;
}

py::list dictionaries_from(const std::vector<NamedSample>& samples) {
  py::list list;
  for (const NamedSample& sample : samples) {
    py::dict arrays;
    for (const NamedTensor& named : sample) arrays[py::str(named.name)] = array_from(named.tensor);
    list.append(arrays);
  }
  return list;
}

py::str text_from(const std::string& text) { return py::bytes(text).attr("decode")("utf-8", "replace"); }

py::tuple run_python_job(const std::string& command, const std::string& options,
                         const std::vector<ArraySample>& calibration, const std::vector<ArraySample>& data,
                         std::vector<int64_t> labels, const py::object& metric, const py::object& log) {
  Job job = job_from_json(parse_command(command), parse_json(options));
  for (const ArraySample& sample : calibration) job.calibration.samples.push_back(sample_from(sample));
  for (const ArraySample& sample : data) job.data.samples.push_back(sample_from(sample));
  job.label_values = std::move(labels);
  if (!metric.is_none()) {
    job.metric_function = [&](const auto& reference, const auto& candidate) {
      const py::gil_scoped_acquire lock;
      return static_cast<double>(py::float_(metric(dictionaries_from(reference), dictionaries_from(candidate))));
    };
  }
  job.listener.message = [&](const std::string& line) {
    const py::gil_scoped_acquire lock;
    log(text_from(line));
  };
  job.listener.progress = [](std::string_view, size_t, size_t) {
    const py::gil_scoped_acquire lock;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();  // Ctrl-C
  };
  JobResult result;
  {
    const py::gil_scoped_release unlock;
    result = run_job(job);
  }
  return py::make_tuple(result.passed, text_from(result.text), text_from(to_json(result.report)));
}

std::vector<std::string> names_of(const Graph& graph, const std::vector<ValueId>& ids) {
  std::vector<std::string> names;
  names.reserve(ids.size());
  for (const ValueId id : ids) names.push_back(graph.values[id].name);
  return names;
}

py::list run_session(const Session& session, const ArraySample& arrays) {
  const NamedSample sample = sample_from(arrays);
  std::vector<Tensor> outputs;
  {
    const py::gil_scoped_release unlock;
    outputs = session.run(fit_sample(sample, session.graph()));
  }
  py::list list;
  for (const Tensor& output : outputs) list.append(array_from(output));
  return list;
}

Session session_from_json(const std::string& options) {
  return open_session(job_from_json(Command::Run, parse_json(options)));
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::register_exception<InputError>(module, "InputError", PyExc_ValueError);
  module.attr("version") = std::string(bitfold_version());
  module.def("set_threads", &set_thread_count);
  module.def("run_job", &run_python_job);
  py::class_<Session>(module, "Session")
      .def(py::init(&session_from_json))
      .def("inputs", [](const Session& session) { return names_of(session.graph(), session.graph().inputs); })
      .def("outputs", [](const Session& session) { return names_of(session.graph(), session.graph().outputs); })
      .def("run", &run_session);
}

}  // namespace bitfold
