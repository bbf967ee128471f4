// The small operations between a layer's matrix products.
#pragma once

#include "../isa.h"
#include "vector.h"

namespace accel {
namespace {

template <class T>
void widen(const void* in, float* out, int64_t size) {
  for (int64_t i = 0; i < round_up(size, kPadding); i += kLanes) {
    store(out + i, i < size ? load(static_cast<const T*>(in) + i, size - i) : Vec{});
  }
}

template <class T, class Op>
void map_rows(Matrix a, Matrix b, Matrix out, int64_t rows, int64_t size, Op op) {
  for (int64_t row = 0; row < rows; ++row) {
    const T* x = static_cast<const T*>(a.data) + row * a.stride;
    const T* y = static_cast<const T*>(b.data) + row * b.stride;
    T* z = static_cast<T*>(out.data) + row * out.stride;
    for (int64_t i = 0; i < size; i += kLanes) {
      store(z + i, op(load(x + i, size - i), load(y + i, size - i)), size - i);
    }
  }
}

template <class T>
void pointwise(Pointwise op, Matrix a, Matrix b, Matrix out, int64_t rows, int64_t size) {
  const auto map = [&](auto function) { map_rows<T>(a, b, out, rows, size, function); };
  switch (op) {
    case Pointwise::copy:
      for (int64_t row = 0; row < rows; ++row) {
        __builtin_memmove(static_cast<T*>(out.data) + row * out.stride,
                          static_cast<const T*>(a.data) + row * a.stride, size * sizeof(T));
      }
      return;
    case Pointwise::neg:
      return map([](Vec x, Vec) { return -x; });
    case Pointwise::silu:
      return map([](Vec x, Vec) { return x / (exp(-x) + 1.0f); });
    case Pointwise::add:
      return map([](Vec x, Vec y) { return x + y; });
    case Pointwise::sub:
      return map([](Vec x, Vec y) { return x - y; });
    case Pointwise::mul:
      return map([](Vec x, Vec y) { return x * y; });
  }
}

template <class T>
void rms_norm(const void* x, const void* residual, const void* weight, void* out, void* sum_out,
              int64_t size, float epsilon) {
  const auto at = [&](const void* row, int64_t i) {
    return load(static_cast<const T*>(row) + i, size - i);
  };
  const auto input = [&](int64_t i) { return residual ? at(x, i) + at(residual, i) : at(x, i); };
  Vec squares = {};
  for (int64_t i = 0; i < size; i += kLanes) squares += input(i) * input(i);
  const float scale = 1 / __builtin_sqrtf(sum(squares) / size + epsilon);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec value = input(i);
    if (residual) store(static_cast<T*>(sum_out) + i, value, size - i);
    // vLLM and transformers both round before the weight.
    store(static_cast<T*>(out) + i, round_to<T>(value * scale) * at(weight, i), size - i);
  }
}

// The first of the greatest elements. A NaN is never the greatest.
template <class T>
int64_t argmax(const void* row, int64_t size) {
  constexpr int64_t kStretch = 512;
  const T* x = static_cast<const T*>(row);
  const auto at = [&](int64_t i) { return load(x + i, 1)[0]; };
  int64_t best_start = 0;
  float best = -kInfinity;
  for (int64_t start = 0; start < size; start += kStretch) {
    const int64_t end = min(start + kStretch, size);
    Vec top = splat(-kInfinity);
    int64_t i = start;
    for (; i + kLanes <= end; i += kLanes) top = max(load(x + i), top);
    for (; i < end; ++i) top = max(splat(at(i)), top);
    if (const float value = largest(top); value > best) best = value, best_start = start;
  }
  for (int64_t i = best_start; i < size; ++i) {
    if (at(i) == best) return i;
  }
  return 0;
}

}  // namespace
}  // namespace accel
