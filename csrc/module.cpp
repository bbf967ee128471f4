// The Python module. Tensors arrive through DLPack, so nothing here depends on torch's ABI.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "step.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace accel {
namespace {

using Array = nb::ndarray<nb::device::cpu>;

DType dtype_of(const Array& array) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, uint8_t bits) {
    return array.dtype() == nb::dlpack::dtype{uint8_t(code), bits, 1};
  };
  if (is(Code::Float, 32)) return DType::float32;
  if (is(Code::Bfloat, 16)) return DType::bfloat16;
  if (is(Code::Float, 16)) return DType::float16;
  if (is(Code::Int, 32)) return DType::int32;
  require(is(Code::Int, 64), "expected float32, bfloat16, float16, int32 or int64");
  return DType::int64;
}

Tensor view(const Array& array) {
  const size_t rank = array.ndim();
  require(rank > 0, "expected a tensor, not a scalar");
  Tensor tensor{std::make_shared<Array>(array),
                static_cast<char*>(array.data()),
                dtype_of(array),
                int64_t(array.itemsize()),
                Shape(array.shape_ptr(), array.shape_ptr() + rank),
                Shape(array.stride_ptr(), array.stride_ptr() + rank)};
  require(tensor.shape.back() <= 1 || tensor.strides.back() == 1 || array.size() == 0,
          "a tensor's last dimension must be dense");
  tensor.strides.back() = 1;
  return tensor;
}

struct Program {
  std::vector<Step> steps;

  void run(const std::vector<const Batch*>& batches, const InUse& in_use, int threads) const {
    for (const auto& [capacity, rows] : in_use) {
      require(0 <= rows && rows <= capacity, "more rows are in use than there are");
    }
    require(0 < threads && threads <= 4096, "threads must be between 1 and 4096");
    nb::gil_scoped_release unlocked;
    Team::lead(threads, [&](Team& team) {
      for (const Step& step : steps) step.run({team, batches, in_use});
    });
  }
};

}  // namespace
}  // namespace accel

NB_MODULE(_native, m) {
  using namespace accel;
  nb::set_leak_warnings(false);  // An engine's graphs live until the interpreter exits.

  nb::class_<Tensor>(m, "Tensor").def("__init__", [](Tensor* self, const Array& array) {
    new (self) Tensor(view(array));
  });
  nb::class_<Batch>(m, "Batch").def(nb::init<Tensor, Tensor, Tensor, Tensor>());
  nb::class_<Step>(m, "Step");
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::vector<Step>>())
      .def("run", &Program::run, "batches"_a, "in_use"_a, "threads"_a);
  nb::enum_<Pointwise>(m, "Pointwise")
      .value("copy", Pointwise::copy)
      .value("neg", Pointwise::neg)
      .value("silu", Pointwise::silu)
      .value("add", Pointwise::add)
      .value("sub", Pointwise::sub)
      .value("mul", Pointwise::mul);

  m.def("linear", linear, "x"_a, "weight"_a, "bias"_a.none(), "out"_a);
  m.def("store_kv", store_kv, "key"_a, "value"_a, "keys"_a, "values"_a, "batch"_a);
  m.def("attention", attention, "query"_a, "keys"_a, "values"_a, "out"_a, "batch"_a, "scale"_a,
        "window"_a, "soft_cap"_a, "sinks"_a.none());
  m.def("pointwise", pointwise, "op"_a, "a"_a, "b"_a.none(), "out"_a);
  m.def("rms_norm", rms_norm, "x"_a, "residual"_a.none(), "weight"_a, "epsilon"_a, "out"_a,
        "sum"_a.none());
  m.def("gather_rows", gather_rows, "table"_a, "indices"_a, "out"_a);
  m.def("argmax", argmax, "x"_a, "out"_a);
  m.def("instruction_sets", instruction_sets);
  m.def("choose_instruction_set", choose_instruction_set, "name"_a);
}
