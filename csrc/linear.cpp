#include <algorithm>

#include "step.h"

namespace accel {

// A long prefill goes in panels of tokens that fit the second-level cache.
constexpr int64_t kPanelFloats = 64 * 1024;
constexpr int64_t kTasksEach = 12;

Step linear(Tensor x, Tensor weight, Optional bias, Tensor out) {
  require(x.rank() == 2 && weight.rank() == 2, "linear: x and weight must be matrices");
  const int64_t capacity = x.shape[0], depth = x.shape[1], features = weight.shape[0];
  require(weight.is(x.dtype, {features, depth}), "linear: weight must match x in type and depth");
  require(!bias || bias->is(x.dtype, {features}), "linear: bias must be [features], typed as x");
  require(out.is(x.dtype, {capacity, features}),
          "linear: out must be [tokens, features], typed as x");
  const Loops& loops = loops_for(x.dtype);

  // The extra line keeps rows whose size is a power of two out of one cache set.
  const int64_t stride = padded(depth) + kPadding;
  const int64_t panel = std::max<int64_t>(kPanelFloats / stride / 12, 1) * 12;
  // Copied out of the tensors, whose shapes the weights will have pushed out of the cache.
  const int64_t item = x.item_size, x_stride = x.strides[0];
  const int64_t weight_stride = weight.strides[0], out_stride = out.strides[0];
  return {[=, &loops](const Run& run) {
    const int64_t tokens = run.rows(capacity);
    // Taking a task waits for the reads in flight, so a thread gets only enough to even out.
    const int64_t in_task =
        ceil_div(features, kFeaturesAtOnce * kTasksEach * run.team.size()) * kFeaturesAtOnce;
    if (in_task == 0) return;
    // Each thread stages its own copy. Writing to a shared one would wait for the others' caches.
    const int64_t each = std::min(panel, tokens) * stride;
    float* copies = scratch<LinearTask>(each * run.team.size());
    for (int64_t first = 0; first < tokens; first += panel) {
      const int64_t count = std::min(panel, tokens - first);
      const auto stage = [&](int thread) {
        for (int64_t t = 0; t < count; ++t) {
          loops.stage(x.data + (first + t) * x_stride * item, copies + thread * each + t * stride,
                      depth);
        }
      };
      const auto multiply = [&](int64_t index, int thread) {
        const int64_t end = std::min((index + 1) * in_task, features);
        for (int64_t f = index * in_task; f < end; f += kFeaturesAtOnce) {
          loops.linear({copies + thread * each, weight.data + f * weight_stride * item,
                        bias ? bias->data + f * item : nullptr,
                        out.data + (first * out_stride + f) * item, count,
                        std::min(kFeaturesAtOnce, end - f), depth, stride, weight_stride,
                        out_stride});
        }
      };
      run.team.for_each(ceil_div(features, in_task), std::cref(multiply), std::cref(stage));
    }
  }};
}

}  // namespace accel
