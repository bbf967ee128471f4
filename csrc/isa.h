// The inner loops, one table for each instruction set. They trust their arguments: the steps in
// step.h check them first. Strides count elements.
#pragma once

#include <cstdint>

namespace accel {

// Float buffers are padded with zeros to a multiple of the widest vector.
constexpr int64_t kPadding = 16;

// A multiple of every instruction set's tile height.
constexpr int64_t kFeaturesAtOnce = 12;

struct LinearTask {
  const float* x;  // staged
  const void* weight;
  const void* bias;  // or null
  void* out;
  int64_t tokens, features, depth;
  int64_t x_stride, weight_stride, out_stride;
};

// Some consecutive queries of one request, for the query heads of one KV head.
struct AttentionTask {
  const void *query, *keys, *values;
  void* out;
  const int32_t* blocks;
  const float* sinks;  // or null
  float* scratch;      // for each row: a padded query, a padded value and two floats
  int64_t tokens, heads, first_position;
  int64_t key_size, value_size, block_size, window;
  int64_t query_strides[2], out_strides[2];  // token, head
  int64_t key_strides[2], value_strides[2];  // block, token
  float scale, soft_cap;
};

constexpr int64_t kKeysAtOnce = 64;
constexpr int64_t kQueriesAtOnce = 3;

enum class Pointwise { copy, neg, silu, add, sub, mul };

struct Matrix {
  void* data;
  int64_t stride;
};

// The loops for one element type.
struct Loops {
  void (*widen)(const void* in, float* out, int64_t size);  // pads `out`
  void (*stage)(const void* in, float* out, int64_t size);  // the same, in `linear`'s own format
  void (*linear)(const LinearTask&);
  void (*attention)(const AttentionTask&);
  void (*pointwise)(Pointwise, Matrix a, Matrix b, Matrix out, int64_t rows, int64_t size);
  // With a residual, normalises x + residual and also writes that sum.
  void (*rms_norm)(const void* x, const void* residual, const void* weight, void* out, void* sum,
                   int64_t size, float epsilon);
  int64_t (*argmax)(const void* row, int64_t size);
};

struct Isa {
  const char* name;
  Loops float32, bfloat16, float16;
};

}  // namespace accel
