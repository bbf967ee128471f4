// Steps that are too small to share among threads.
#include <array>
#include <cstring>

#include "step.h"

namespace accel {

Step pointwise(Pointwise op, Tensor a, Optional second, Tensor out) {
  const bool binary = op == Pointwise::add || op == Pointwise::sub || op == Pointwise::mul;
  require(binary == second.has_value(), "pointwise: wrong number of operands");
  const Tensor b = second.value_or(a);
  require(a.is(out.dtype, out.shape) && b.is(out.dtype, out.shape),
          "pointwise: the operands must match out in type and shape");
  require(out.rank() >= 2, "pointwise: the operands must have two dimensions or more");
  const Loops& loops = loops_for(out.dtype);

  // Worked out now, because the weights will have pushed the shapes out of the cache.
  const int64_t outer = out.rank() - 2, rows = out.shape[outer], size = out.shape.back();
  std::vector<std::array<Matrix, 3>> matrices;
  for (int64_t n = 0, count = out.count(outer); n < count; ++n) {
    const auto matrix = [&](const Tensor& t) { return Matrix{t.nth(n, outer), t.strides[outer]}; };
    matrices.push_back({matrix(a), matrix(b), matrix(out)});
  }
  return {[=, &loops, owners = std::array{a.owner, b.owner, out.owner}](const Run&) {
    for (const auto& [x, y, z] : matrices) loops.pointwise(op, x, y, z, rows, size);
  }};
}

Step rms_norm(Tensor x, Optional residual, Tensor weight, float epsilon, Tensor out, Optional sum) {
  require(residual.has_value() == sum.has_value(), "rms_norm: residual and sum go together");
  for (const Tensor& other : {out, residual.value_or(x), sum.value_or(x)}) {
    require(other.is(x.dtype, x.shape), "rms_norm: residual, out and sum must match x");
  }
  require(weight.is(x.dtype, {x.shape.back()}), "rms_norm: weight must match a row of x");
  const Loops& loops = loops_for(x.dtype);
  return {[=, &loops](const Run&) {
    const int64_t outer = x.rank() - 1;
    for (int64_t n = 0, count = x.count(outer); n < count; ++n) {
      loops.rms_norm(x.nth(n, outer), residual ? residual->nth(n, outer) : nullptr, weight.data,
                     out.nth(n, outer), sum ? sum->nth(n, outer) : nullptr, x.shape.back(),
                     epsilon);
    }
  }};
}

Step gather_rows(Tensor table, Tensor indices, Tensor out) {
  const bool narrow = indices.dtype == DType::int32;
  require(indices.rank() == 1 && (narrow || indices.dtype == DType::int64),
          "gather_rows: indices must be a vector of integers");
  require(table.rank() == 2 && out.is(table.dtype, {indices.shape[0], table.shape[1]}),
          "gather_rows: out must have one of the table's rows for each index");
  return {[=](const Run&) {
    for (int64_t n = 0; n < indices.shape[0]; ++n) {
      const int64_t row = narrow ? *indices.at<int32_t>(n) : *indices.at<int64_t>(n);
      require(0 <= row && row < table.shape[0], "gather_rows: an index is outside the table");
      std::memmove(out.at(n), table.at(row), table.shape[1] * table.item_size);
    }
  }};
}

Step argmax(Tensor x, Tensor out) {
  require(x.rank() == 2 && x.shape[1] > 0, "argmax: x must be a matrix with columns");
  require(out.is(DType::int64, {x.shape[0]}), "argmax: out must hold an int64 for each row");
  const Loops& loops = loops_for(x.dtype);
  return {[=, &loops](const Run&) {
    for (int64_t n = 0; n < x.shape[0]; ++n)
      *out.at<int64_t>(n) = loops.argmax(x.at(n), x.shape[1]);
  }};
}

}  // namespace accel
