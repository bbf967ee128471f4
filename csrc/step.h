// A step is one operation, bound to its tensors. Shapes are checked when it is made, and indices
// each time that it runs. A model's forward pass replays as a list of steps, with no Python.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "isa.h"
#include "team.h"
#include "tensor.h"

namespace accel {

// Requests laid end to end; see RaggedBatch in vllm_accel/kernels/host/paged.py.
struct Batch {
  Tensor query_starts, context_lengths, block_table, slots;

  Batch(Tensor query_starts, Tensor context_lengths, Tensor block_table, Tensor slots);
};

// From a number of rows to how many of them are in use.
using InUse = std::map<int64_t, int64_t>;

// What changes from one run to the next. Attention steps name their batch by its index.
struct Run {
  Team& team;
  const std::vector<const Batch*>& batches;
  const InUse& in_use;

  // A step whose tensors have this first dimension skips the rows after these.
  int64_t rows(int64_t capacity) const {
    const auto found = in_use.find(capacity);
    return found == in_use.end() ? capacity : found->second;
  }
};

struct Step {
  std::function<void(const Run&)> run;
};

using Optional = std::optional<Tensor>;

Step linear(Tensor x, Tensor weight, Optional bias, Tensor out);
Step store_kv(Tensor key, Tensor value, Tensor keys, Tensor values, size_t batch);
Step attention(Tensor query, Tensor keys, Tensor values, Tensor out, size_t batch, float scale,
               int64_t window, float soft_cap, Optional sinks);
Step pointwise(Pointwise op, Tensor a, Optional b, Tensor out);
Step rms_norm(Tensor x, Optional residual, Tensor weight, float epsilon, Tensor out, Optional sum);
Step gather_rows(Tensor table, Tensor indices, Tensor out);
Step argmax(Tensor x, Tensor out);

// The instruction sets that this processor runs, best first. Steps use the one that is chosen
// when they are made, which is the best unless a test chooses another.
std::vector<std::string> instruction_sets();
void choose_instruction_set(const std::string& name);
const Loops& loops_for(DType dtype);

// A buffer that belongs to the calling thread, starts on a cache line, and lasts until its next
// call with the same Owner.
template <class Owner>
float* scratch(int64_t size) {
  struct alignas(64) Line {
    float values[kPadding];
  };
  thread_local std::vector<Line> lines;
  if (int64_t(lines.size()) * kPadding < size) lines.resize(ceil_div(size, kPadding));
  return reinterpret_cast<float*>(lines.data());
}

inline int64_t padded(int64_t size) { return ceil_div(size, kPadding) * kPadding; }

}  // namespace accel
