// out = x * weight^T + bias, on weights as torch stores them. A tile of weights is widened in
// registers and used for several tokens, so a few tokens cost one pass over memory.
//
// Each output has one accumulator whatever the tile, so a token's result is the same in any batch.
#pragma once

#include "../isa.h"
#include "rows.h"
#include "vector.h"

namespace accel {
namespace {

// The accumulators fill the registers: 16 of them up to AVX2, and 32 with AVX-512.
constexpr int kTileFeatures = kLanes == 16 ? 4 : 3;
constexpr int kTileTokens = kLanes == 16 ? 6 : 4;
constexpr uintptr_t kPrefetchBytes = 4096;
constexpr int kSecondLevelCache = 2;  // It allows more reads in flight than the first does.
static_assert(kFeaturesAtOnce % kTileFeatures == 0);

// How a vector of weights meets a vector of staged inputs. Each covers kWidth elements of a row.
template <class T>
struct Product {
  static constexpr int kWidth = kLanes;
  static void stage(const void* x, float* staged, int64_t size) { widen<T>(x, staged, size); }
  static ACCEL_INLINE Vec weights(const T* from, int64_t left) { return load(from, left); }
  static ACCEL_INLINE Vec add(Vec total, Vec weights, Vec inputs) {
    return total + weights * inputs;
  }
};

#if defined(__AVX512BF16__)
// Each lane holds a pair, which one instruction multiplies without widening.
template <>
struct Product<BFloat16> {
  static constexpr int kWidth = 2 * kLanes;
  static void stage(const void* x, float* staged, int64_t size) {
    for (int64_t i = 0; i < size; i += kWidth) {
      store(staged + i / 2, weights(static_cast<const BFloat16*>(x) + i, size - i));
    }
  }
  static ACCEL_INLINE Vec weights(const BFloat16* from, int64_t left) {
    if (left >= kWidth) return read<Vec>(from);
    return (Vec)_mm512_maskz_loadu_epi16((1u << left) - 1, from);
  }
  static ACCEL_INLINE Vec add(Vec total, Vec weights, Vec inputs) {
    return _mm512_dpbf16_ps(total, (__m512bh)weights, (__m512bh)inputs);
  }
};
#endif

// A tile's rows are read side by side, which defeats the hardware's prefetcher. So ask for the next
// task's weights in memory order, evenly over all the passes that this task makes over its own.
struct Prefetcher {
  uintptr_t address, step;

  ACCEL_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kSecondLevelCache);
    address += step;
  }
};

template <class T>
constexpr int kTileBytes = kTileFeatures * Product<T>::kWidth * sizeof(T);
template <class T>
constexpr int kTileLines = (kTileBytes<T> + 63) / 64;

// Writes result[token][feature].
template <class T, int Tokens>
void linear_tile(const LinearTask& task, const float* x, int64_t feature, Prefetcher& prefetcher,
                 float (*result)[kPadding]) {
  constexpr int kWidth = Product<T>::kWidth;
  const T* rows[kTileFeatures];
  ACCEL_UNROLL
  for (int f = 0; f < kTileFeatures; ++f) {
    const int64_t row = min(feature + f, task.features - 1);
    rows[f] = static_cast<const T*>(task.weight) + row * task.weight_stride;
  }
  const int64_t depth = task.depth, x_stride = task.x_stride;
  Vec totals[Tokens][4] = {};
  const auto accumulate = [&](int64_t k, int64_t left) __attribute__((always_inline)) {
    Vec weights[kTileFeatures];
    ACCEL_UNROLL
    for (int f = 0; f < kTileFeatures; ++f) weights[f] = Product<T>::weights(rows[f] + k, left);
    ACCEL_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const Vec input = load(x + t * x_stride + uint64_t(k) / (kWidth / kLanes));
      ACCEL_UNROLL
      for (int f = 0; f < kTileFeatures; ++f) {
        totals[t][f] = Product<T>::add(totals[t][f], weights[f], input);
      }
    }
  };

  Prefetcher ahead = prefetcher;
  int64_t k = 0;
  for (; k + kWidth <= depth; k += kWidth) {
    ACCEL_UNROLL
    for (int line = 0; line < kTileLines<T>; ++line) ahead.advance();
    accumulate(k, kWidth);
  }
  prefetcher = ahead;
  if (k < depth) accumulate(k, depth - k);

  ACCEL_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    write(result[t] + feature, sums(totals[t][0], totals[t][1], totals[t][2], totals[t][3]));
  }
}

// One token takes so few instructions for each line of weights that Zen 4 drops the requests to
// prefetch, and does better alone. Zen 5 does not: without them it takes 1.4 times as long.
inline bool one_token_outruns_prefetching() {
#if defined(__AVX512BF16__)
  return __builtin_cpu_is("amdfam19h");
#else
  return false;
#endif
}

// As linear_tile, for one token: a row at a time, which the hardware's prefetcher can follow.
template <class T>
void linear_rows(const LinearTask& task, const float* x, int64_t feature, float* result) {
  constexpr int kWidth = Product<T>::kWidth;
  Vec totals[4] = {};
  ACCEL_UNROLL
  for (int f = 0; f < kTileFeatures; ++f) {
    const int64_t index = min(feature + f, task.features - 1);
    const T* row = static_cast<const T*>(task.weight) + index * task.weight_stride;
    for (int64_t k = 0; k < task.depth; k += kWidth) {
      totals[f] = Product<T>::add(totals[f], Product<T>::weights(row + k, task.depth - k),
                                  load(x + uint64_t(k) / (kWidth / kLanes)));
    }
  }
  write(result + feature, sums(totals[0], totals[1], totals[2], totals[3]));
}

template <class T, int Tokens = kTileTokens>
void linear_tokens(const LinearTask& task, int64_t first, Prefetcher& ahead) {
  if constexpr (Tokens > 1) {
    if (task.tokens - first < Tokens) return linear_tokens<T, Tokens - 1>(task, first, ahead);
  }
  float result[Tokens][kPadding] = {};
  for (int64_t f = 0; f < task.features; f += kTileFeatures) {
    const float* x = task.x + first * task.x_stride;
    if (Tokens == 1 && Product<T>::kWidth > kLanes && one_token_outruns_prefetching()) {
      linear_rows<T>(task, x, f, result[0]);
    } else {
      linear_tile<T, Tokens>(task, x, f, ahead, result);
    }
  }
  for (int t = 0; t < Tokens; ++t) {
    T* out = static_cast<T*>(task.out) + (first + t) * task.out_stride;
    for (int64_t f = 0; f < task.features; f += kLanes) {
      Vec value = load(result[t] + f);
      if (task.bias) value += load(static_cast<const T*>(task.bias) + f, task.features - f);
      store(out + f, value, task.features - f);
    }
  }
}

template <class T>
void linear(const LinearTask& task) {
  const int64_t passes = max(task.tokens / kTileTokens, 1);
  const int64_t distance = (passes > 1 ? kFeaturesAtOnce : kTileFeatures - 1) * task.weight_stride;
  Prefetcher ahead{reinterpret_cast<uintptr_t>(task.weight) + distance * sizeof(T) + kPrefetchBytes,
                   uintptr_t(round_up(kTileBytes<T> / kTileLines<T>, passes) / passes)};
  for (int64_t first = 0; first < task.tokens; first += kTileTokens) {
    linear_tokens<T>(task, first, ahead);
  }
}

}  // namespace
}  // namespace accel
