// Attention with a running softmax. All the queries of a task meet a chunk of keys while it is in
// the cache. Chunks start at fixed positions, so a query's result is the same in any batch.
#pragma once

#include "../isa.h"
#include "rows.h"
#include "vector.h"

namespace accel {
namespace {

constexpr int kRows = kQueriesAtOnce;
using Scores = float[kRows][kKeysAtOnce];

// Slot i is position start + i. Only slots in [first, end) hold a token; the others repeat one.
template <class T>
struct Chunk {
  int64_t start, first, end;
  const T* keys[kKeysAtOnce];
  const T* values[kKeysAtOnce];

  void locate(const AttentionTask& task, int64_t from, int64_t to) {
    start = from / kKeysAtOnce * kKeysAtOnce;
    first = from - start;
    end = min(kKeysAtOnce, to - start);
    int64_t index = from / task.block_size, offset = from % task.block_size;
    for (int64_t i = first; i < end; ++i) {
      const int64_t block = task.blocks[index];
      keys[i] = static_cast<const T*>(task.keys) + block * task.key_strides[0] +
                offset * task.key_strides[1];
      values[i] = static_cast<const T*>(task.values) + block * task.value_strides[0] +
                  offset * task.value_strides[1];
      if (++offset == task.block_size) offset = 0, ++index;
    }
    for (int64_t i = 0; i < first; ++i) keys[i] = keys[first], values[i] = values[first];
    for (int64_t i = end; i < kKeysAtOnce; ++i) keys[i] = keys[first], values[i] = values[first];
  }
};

template <class T>
ACCEL_INLINE void prefetch_row(const T* row, int64_t size) {
  for (int64_t i = 0; i < size; i += 64 / sizeof(T)) __builtin_prefetch(row + i);
}

// `next`, if given, is prefetched on the way.
template <class T>
void score(const AttentionTask& task, const float* queries, int64_t stride, const Chunk<T>& chunk,
           const Chunk<T>* next, Scores& scores) {
  const int64_t size = task.key_size;
  for (int64_t i = chunk.first / 4 * 4; i < chunk.end; i += 4) {
    for (int k = 0; next && k < 4; ++k) {
      prefetch_row(next->keys[i + k], size);
      prefetch_row(next->values[i + k], task.value_size);
    }
    Vec totals[kRows][4] = {};
    const auto accumulate = [&](int64_t d, int64_t left) __attribute__((always_inline)) {
      ACCEL_UNROLL
      for (int k = 0; k < 4; ++k) {
        const Vec key = load(chunk.keys[i + k] + d, left);
        ACCEL_UNROLL
        for (int r = 0; r < kRows; ++r) totals[r][k] += key * load(queries + r * stride + d);
      }
    };
    int64_t d = 0;
    for (; d + kLanes <= size; d += kLanes) accumulate(d, kLanes);
    if (d < size) accumulate(d, size - d);
    ACCEL_UNROLL
    for (int r = 0; r < kRows; ++r) {
      write(scores[r] + i, sums(totals[r][0], totals[r][1], totals[r][2], totals[r][3]));
    }
  }
}

// Turns the scores in [first, end) into weights and the others into zeros. Returns the factor
// that brings what was summed before to the new peak.
inline float weigh(const AttentionTask& task, float* scores, int64_t first, int64_t end,
                   float& peak, float& mass) {
  Vec slot, top = splat(peak);
  for (int i = 0; i < kLanes; ++i) slot[i] = i;
  for (int i = 0; i < kKeysAtOnce; i += kLanes, slot += float{kLanes}) {
    Vec value = load(scores + i) * task.scale;
    if (task.soft_cap > 0) {  // tanh, through exp
      value = task.soft_cap * (1.0f - 2.0f / (exp(value * (2 / task.soft_cap)) + 1.0f));
    }
    value = (slot >= float(first)) & (slot < float(end)) ? value : splat(-kInfinity);
    store(scores + i, value);
    top = max(top, value);
  }
  const float new_peak = largest(top);
  Vec total = {};
  for (int i = 0; i < kKeysAtOnce; i += kLanes) {
    const Vec weight = exp(load(scores + i) - new_peak);
    store(scores + i, weight);
    total += weight;
  }
  const float factor = exp(splat(peak - new_peak))[0];
  peak = new_peak;
  mass = mass * factor + sum(total);
  return factor;
}

// totals = totals * factors + weights * values, for Width vectors from column d.
template <int Width, class T>
ACCEL_INLINE void mix(const Chunk<T>& chunk, const Scores& weights, const float* factors,
                      float* totals, int64_t stride, int64_t d, int64_t left) {
  Vec mixed[kRows][Width];
  ACCEL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    ACCEL_UNROLL
    for (int w = 0; w < Width; ++w) {
      mixed[r][w] = load(totals + r * stride + d + w * kLanes) * factors[r];
    }
  }
  for (int64_t i = chunk.first; i < chunk.end; ++i) {
    ACCEL_UNROLL
    for (int w = 0; w < Width; ++w) {
      const Vec value = load(chunk.values[i] + d + w * kLanes, left);
      ACCEL_UNROLL
      for (int r = 0; r < kRows; ++r) mixed[r][w] += value * weights[r][i];
    }
  }
  ACCEL_UNROLL
  for (int r = 0; r < kRows; ++r) {
    ACCEL_UNROLL
    for (int w = 0; w < Width; ++w) store(totals + r * stride + d + w * kLanes, mixed[r][w]);
  }
}

template <class T>
void attention(const AttentionTask& task) {
  // A row is one head of one token. Rows past the last fill the tile and are dropped.
  const int64_t rows = task.tokens * task.heads, padded_rows = round_up(rows, kRows);
  const int64_t query_stride = round_up(task.key_size, kPadding);
  const int64_t total_stride = round_up(task.value_size, kPadding);
  float* queries = task.scratch;
  float* totals = queries + padded_rows * query_stride;
  float* peaks = totals + padded_rows * total_stride;
  float* masses = peaks + padded_rows;
  __builtin_memset(queries, 0, (peaks - queries) * sizeof(float));
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t token = row / task.heads, head = row % task.heads;
    const int64_t at = token * task.query_strides[0] + head * task.query_strides[1];
    widen<T>(static_cast<const T*>(task.query) + at, queries + row * query_stride, task.key_size);
    // Finite, so that a chunk which hides every key does not subtract infinities.
    const bool sunk = task.sinks && task.sinks[head] > -kInfinity;
    peaks[row] = sunk ? task.sinks[head] : -3e38f;
    masses[row] = sunk ? 1 : 0;
  }

  const auto oldest_seen = [&](int64_t position) {
    return task.window ? max(0, position - task.window + 1) : 0;
  };
  const int64_t end = task.first_position + task.tokens;
  Chunk<T> chunks[2], *chunk = chunks;
  chunk->locate(task, oldest_seen(task.first_position), end);
  Scores scores = {};
  while (chunk) {
    Chunk<T>* next = nullptr;
    if (chunk->start + kKeysAtOnce < end) {
      next = chunk == chunks ? chunks + 1 : chunks;
      next->locate(task, chunk->start + kKeysAtOnce, end);
    }
    for (int64_t row = 0; row < rows; row += kRows) {
      score(task, queries + row * query_stride, query_stride, *chunk, row ? nullptr : next, scores);
      float factors[kRows] = {};
      for (int r = 0; r < min(kRows, rows - row); ++r) {
        const int64_t position = task.first_position + (row + r) / task.heads;
        factors[r] = weigh(task, scores[r], oldest_seen(position) - chunk->start,
                           position + 1 - chunk->start, peaks[row + r], masses[row + r]);
      }
      float* total = totals + row * total_stride;
      int64_t d = 0;
      for (; d + 4 * kLanes <= task.value_size; d += 4 * kLanes) {
        mix<4>(*chunk, scores, factors, total, total_stride, d, kLanes);
      }
      for (; d < task.value_size; d += kLanes) {
        mix<1>(*chunk, scores, factors, total, total_stride, d, task.value_size - d);
      }
    }
    chunk = next;
  }

  for (int64_t row = 0; row < rows; ++row) {
    T* out = static_cast<T*>(task.out) + row / task.heads * task.out_strides[0] +
             row % task.heads * task.out_strides[1];
    for (int64_t d = 0; d < task.value_size; d += kLanes) {
      store(out + d, load(totals + row * total_stride + d) / masses[row], task.value_size - d);
    }
  }
}

}  // namespace
}  // namespace accel
