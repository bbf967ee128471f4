// Steps that treat each row by itself.
#include <array>
#include <cstring>

#include "step.h"

namespace accel {
namespace {

// Less than this is done sooner than another thread hears of it.
constexpr int64_t kElementsToShare = 16 * 1024;

// Calls task(row) for each row in use. A row goes to the same thread in every step.
template <class Task>
void for_rows(const Run& run, int64_t capacity, int64_t row_size, Task task) {
  const int64_t rows = run.rows(capacity);
  const auto range = [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) task(row);
  };
  if (rows < 2 || rows * row_size < kElementsToShare) return range(0, rows);
  const int64_t parts = run.team.size();
  run.team.for_each(
      parts, [&](int64_t part, int) { range(rows * part / parts, rows * (part + 1) / parts); });
}

}  // namespace

Step pointwise(Pointwise op, Tensor a, Optional second, Tensor out) {
  const bool binary = op == Pointwise::add || op == Pointwise::sub || op == Pointwise::mul;
  require(binary == second.has_value(), "pointwise: wrong number of operands");
  const Tensor b = second.value_or(a);
  require(a.is(out.dtype, out.shape) && b.is(out.dtype, out.shape),
          "pointwise: the operands must match out in type and shape");
  require(out.rank() >= 3, "pointwise: the operands must have three dimensions or more");
  const Loops& loops = loops_for(out.dtype);

  // Worked out now, because the weights will have pushed the shapes out of the cache.
  const int64_t capacity = out.shape[0], outer = out.rank() - 2;
  const int64_t lines = out.shape[outer], size = out.shape.back();
  const std::array row_bytes{a.strides[0] * a.item_size, b.strides[0] * b.item_size,
                             out.strides[0] * out.item_size};
  std::vector<std::array<Matrix, 3>> matrices;  // of the first row
  for (int64_t n = 0; n * capacity < out.count(outer); ++n) {
    const auto matrix = [&](const Tensor& t) { return Matrix{t.nth(n, outer), t.strides[outer]}; };
    matrices.push_back({matrix(a), matrix(b), matrix(out)});
  }
  return {[=, &loops, owners = std::array{a.owner, b.owner, out.owner}](const Run& run) {
    for_rows(run, capacity, matrices.size() * lines * size, [&](int64_t row) {
      for (auto m : matrices) {
        for (int i = 0; i < 3; ++i) m[i].data = static_cast<char*>(m[i].data) + row * row_bytes[i];
        loops.pointwise(op, m[0], m[1], m[2], lines, size);
      }
    });
  }};
}

Step rms_norm(Tensor x, Optional residual, Tensor weight, float epsilon, Tensor out, Optional sum) {
  require(residual.has_value() == sum.has_value(), "rms_norm: residual and sum go together");
  for (const Tensor& other : {out, residual.value_or(x), sum.value_or(x)}) {
    require(other.is(x.dtype, x.shape), "rms_norm: residual, out and sum must match x");
  }
  require(x.rank() >= 2, "rms_norm: x must have two dimensions or more");
  require(weight.is(x.dtype, {x.shape.back()}), "rms_norm: weight must match a row of x");
  const Loops& loops = loops_for(x.dtype);
  const int64_t capacity = x.shape[0], outer = x.rank() - 1, size = x.shape.back();
  const int64_t lines = capacity ? x.count(outer) / capacity : 0;
  return {[=, &loops](const Run& run) {
    for_rows(run, capacity, lines * size, [&](int64_t row) {
      for (int64_t n = row * lines; n < (row + 1) * lines; ++n) {
        loops.rms_norm(x.nth(n, outer), residual ? residual->nth(n, outer) : nullptr, weight.data,
                       out.nth(n, outer), sum ? sum->nth(n, outer) : nullptr, size, epsilon);
      }
    });
  }};
}

Step gather_rows(Tensor table, Tensor indices, Tensor out) {
  const bool narrow = indices.dtype == DType::int32;
  require(indices.rank() == 1 && (narrow || indices.dtype == DType::int64),
          "gather_rows: indices must be a vector of integers");
  require(table.rank() == 2 && out.is(table.dtype, {indices.shape[0], table.shape[1]}),
          "gather_rows: out must have one of the table's rows for each index");
  return {[=](const Run& run) {
    for (int64_t n = 0, rows = run.rows(indices.shape[0]); n < rows; ++n) {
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
  return {[=, &loops](const Run& run) {
    for_rows(run, x.shape[0], x.shape[1],
             [&](int64_t row) { *out.at<int64_t>(row) = loops.argmax(x.at(row), x.shape[1]); });
  }};
}

}  // namespace accel
