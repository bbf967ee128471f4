#include <algorithm>

#include "step.h"

namespace accel {

// A long prefill goes in panels of tokens that fit the second-level cache.
constexpr int64_t kPanelFloats = 64 * 1024;
constexpr int64_t kTasksEach = 12;

Step linear(Tensor x, Tensor weight, Optional bias, Tensor out) {
  require(x.rank() == 2 && weight.rank() == 2, "linear: x and weight must be matrices");
  const int64_t tokens = x.shape[0], depth = x.shape[1], features = weight.shape[0];
  require(weight.is(x.dtype, {features, depth}), "linear: weight must match x in type and depth");
  require(!bias || bias->is(x.dtype, {features}), "linear: bias must be [features], typed as x");
  require(out.is(x.dtype, {tokens, features}),
          "linear: out must be [tokens, features], typed as x");
  const Loops& loops = loops_for(x.dtype);

  // The extra line keeps rows whose size is a power of two out of one cache set.
  const int64_t stride = padded(depth) + kPadding;
  const int64_t panel = std::max<int64_t>(kPanelFloats / stride / 12, 1) * 12;
  return {[=, &loops](const Run& run) {
    // Taking a task waits for the reads in flight, so a thread gets only enough to even out.
    const int64_t in_task =
        ceil_div(features, kFeaturesAtOnce * kTasksEach * run.team.size()) * kFeaturesAtOnce;
    if (in_task == 0) return;
    float* staged = scratch<LinearTask>(std::min(panel, tokens) * stride);
    for (int64_t first = 0; first < tokens; first += panel) {
      const int64_t count = std::min(panel, tokens - first);
      for (int64_t t = 0; t < count; ++t) loops.stage(x.at(first + t), staged + t * stride, depth);
      run.team.for_each(ceil_div(features, in_task), [&](int64_t index, int) {
        const int64_t end = std::min((index + 1) * in_task, features);
        for (int64_t feature = index * in_task; feature < end; feature += kFeaturesAtOnce) {
          loops.linear({staged, weight.at(feature), bias ? bias->at(feature) : nullptr,
                        out.at(first, feature), count, std::min(kFeaturesAtOnce, end - feature),
                        depth, stride, weight.strides[0], out.strides[0]});
        }
      });
    }
  }};
}

}  // namespace accel
