// A view of someone else's memory, and the checks that make it safe to use.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

namespace accel {

enum class DType { float32, bfloat16, float16, int32, int64 };

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

inline int64_t ceil_div(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }

using Shape = std::vector<int64_t>;

// The last dimension is dense: its stride is 1.
struct Tensor {
  std::shared_ptr<void> owner;
  char* data;
  DType dtype;
  int64_t item_size;
  Shape shape, strides;

  int64_t rank() const { return shape.size(); }

  bool is(DType type, const Shape& sizes) const { return dtype == type && shape == sizes; }

  // The address of the element whose leading indices are given, and whose others are zero.
  template <class T = char, class... Index>
  T* at(Index... index) const {
    int64_t offset = 0;
    [[maybe_unused]] size_t dimension = 0;
    ((offset += index * strides[dimension++]), ...);
    return reinterpret_cast<T*>(data + offset * item_size);
  }

  // How many vectors the first `dimensions` indices select, and the address of one of them.
  int64_t count(int64_t dimensions) const {
    int64_t total = 1;
    for (int64_t d = 0; d < dimensions; ++d) total *= shape[d];
    return total;
  }

  char* nth(int64_t n, int64_t dimensions) const {
    int64_t offset = 0;
    for (int64_t d = dimensions - 1; d > 0; n /= shape[d--]) offset += n % shape[d] * strides[d];
    if (dimensions > 0) offset += n * strides[0];
    return data + offset * item_size;
  }
};

}  // namespace accel
