#include <algorithm>
#include <cstring>

#include "step.h"

namespace accel {
namespace {

// Enough rows to repay reading a chunk of keys, and few enough for the first-level cache.
constexpr int64_t kRowsInTask = 24;

struct QueryTile {
  int64_t request, first_token, tokens, first_position;
};

void check_cache(const Tensor& keys, const Tensor& values, DType dtype) {
  require(keys.rank() == 4 && values.rank() == 4 && keys.dtype == dtype &&
              values.is(dtype, {keys.shape[0], keys.shape[1], keys.shape[2], values.shape[3]}),
          "the caches must be [blocks, kv_heads, block_size, size], typed as the tokens");
  require(keys.shape[1] > 0 && keys.shape[2] > 0, "the cache has no heads, or empty blocks");
}

const Batch& batch_at(const Run& run, size_t index) {
  require(index < run.batches.size() && run.batches[index], "this step's batch was not given");
  return *run.batches[index];
}

// Checks every index that attention will follow, and cuts the queries into tiles.
std::vector<QueryTile> plan(const Batch& batch, const Tensor& keys, const Tensor& out,
                            int64_t window, int64_t tile_tokens) {
  std::vector<QueryTile> tiles;
  const int32_t* starts = batch.query_starts.at<int32_t>();
  const int64_t block_size = keys.shape[2];
  for (int64_t request = 0; request < batch.context_lengths.shape[0]; ++request) {
    const int64_t start = starts[request], end = starts[request + 1];
    require(0 <= start && start <= end && end <= out.shape[0],
            "attention: query_starts must rise, and stay within the tokens");
    const int64_t length = *batch.context_lengths.at<int32_t>(request);
    const int64_t first_position = length - (end - start);
    if (start == end) continue;
    if (length == 0) {  // padding
      for (int64_t row = start * out.shape[1]; row < end * out.shape[1]; ++row) {
        std::memset(out.nth(row, 2), 0, out.shape[2] * out.item_size);
      }
      continue;
    }
    require(first_position >= 0, "attention: a context is shorter than its queries");
    const int64_t blocks = ceil_div(length, block_size);
    require(blocks <= batch.block_table.shape[1], "attention: a context outgrows the block table");
    const int64_t oldest = window ? std::max<int64_t>(0, first_position - window + 1) : 0;
    const int32_t* ids = batch.block_table.at<int32_t>(request);
    require(std::all_of(ids + oldest / block_size, ids + blocks,
                        [&](int32_t id) { return 0 <= id && id < keys.shape[0]; }),
            "attention: a block id is outside the cache");
    for (int64_t token = start; token < end; token += tile_tokens) {
      tiles.push_back(
          {request, token, std::min(tile_tokens, end - token), first_position + token - start});
    }
  }
  return tiles;
}

}  // namespace

Batch::Batch(Tensor starts, Tensor lengths, Tensor table, Tensor slots)
    : query_starts(starts), context_lengths(lengths), block_table(table), slots(slots) {
  require(lengths.rank() == 1 && lengths.dtype == DType::int32,
          "context_lengths must be an int32 vector");
  require(starts.rank() == 1 && starts.dtype == DType::int32 && starts.shape[0] > lengths.shape[0],
          "query_starts must be an int32 vector, one longer than context_lengths");
  require(table.rank() == 2 && table.dtype == DType::int32 && table.shape[0] >= lengths.shape[0],
          "block_table must be an int32 matrix, with a row for each request");
  require(slots.rank() == 1 && slots.dtype == DType::int64, "slots must be an int64 vector");
}

Step store_kv(Tensor key, Tensor value, Tensor keys, Tensor values, size_t batch) {
  check_cache(keys, values, key.dtype);
  const int64_t tokens = key.shape[0], heads = keys.shape[1], block_size = keys.shape[2];
  require(key.shape == Shape{tokens, heads, keys.shape[3]} &&
              value.is(key.dtype, {tokens, heads, values.shape[3]}),
          "store_kv: key and value must be [tokens, kv_heads, size], as in the caches");
  return {[=](const Run& run) {
    const Tensor& slots = batch_at(run, batch).slots;
    require(slots.shape[0] <= tokens, "store_kv: there are more slots than tokens");
    for (int64_t token = 0; token < slots.shape[0]; ++token) {
      const int64_t slot = *slots.at<int64_t>(token);
      if (slot < 0) continue;
      const int64_t block = slot / block_size, offset = slot % block_size;
      require(block < keys.shape[0], "store_kv: a slot is outside the cache");
      for (int64_t head = 0; head < heads; ++head) {
        std::memmove(keys.at(block, head, offset), key.at(token, head),
                     key.shape[2] * key.item_size);
        std::memmove(values.at(block, head, offset), value.at(token, head),
                     value.shape[2] * value.item_size);
      }
    }
  }};
}

Step attention(Tensor query, Tensor keys, Tensor values, Tensor out, size_t batch_index,
               float scale, int64_t window, float soft_cap, Optional sinks) {
  check_cache(keys, values, query.dtype);
  require(query.rank() == 3 && query.shape[2] == keys.shape[3],
          "attention: query must be [tokens, heads, key size]");
  const int64_t heads = query.shape[1], kv_heads = keys.shape[1], group = heads / kv_heads;
  require(group > 0 && heads % kv_heads == 0, "attention: heads must be a multiple of kv_heads");
  require(out.is(query.dtype, {query.shape[0], heads, values.shape[3]}),
          "attention: out must be [tokens, heads, value size], typed as query");
  require(window >= 0 && soft_cap >= 0, "attention: window and soft_cap cannot be negative");
  require(!sinks || sinks->shape == Shape{heads}, "attention: sinks must be [heads]");
  const Loops& loops = loops_for(query.dtype);
  const auto widen_sinks = sinks ? loops_for(sinks->dtype).widen : nullptr;

  return {[=, &loops](const Run& run) {
    const Batch& batch = batch_at(run, batch_index);
    // Smaller tiles when that is what it takes to give every thread four, and so even them out.
    const int64_t even = ceil_div(run.rows(query.shape[0]) * kv_heads, 4 * run.team.size());
    const int64_t tile_tokens = std::max<int64_t>(1, std::min(kRowsInTask / group, even));
    const std::vector<QueryTile> tiles = plan(batch, keys, out, window, tile_tokens);

    const int64_t rows = ceil_div(tile_tokens * group, kQueriesAtOnce) * kQueriesAtOnce;
    const int64_t each = padded(rows * (padded(keys.shape[3]) + padded(values.shape[3]) + 2));
    float* wide_sinks = scratch<AttentionTask>(padded(heads) + run.team.size() * each);
    if (sinks) widen_sinks(sinks->data, wide_sinks, heads);

    const int64_t count = tiles.size();
    run.team.for_each(count * kv_heads, [&](int64_t index, int thread) {
      const QueryTile& tile = tiles[index % count];
      const int64_t kv_head = index / count, head = kv_head * group;
      loops.attention({query.at(tile.first_token, head),
                       keys.at(0, kv_head),
                       values.at(0, kv_head),
                       out.at(tile.first_token, head),
                       batch.block_table.at<int32_t>(tile.request),
                       sinks ? wide_sinks + head : nullptr,
                       wide_sinks + padded(heads) + thread * each,
                       tile.tokens,
                       group,
                       tile.first_position,
                       keys.shape[3],
                       values.shape[3],
                       keys.shape[2],
                       window,
                       {query.strides[0], query.strides[1]},
                       {out.strides[0], out.strides[1]},
                       {keys.strides[0], keys.strides[2]},
                       {values.strides[0], values.strides[2]},
                       scale,
                       soft_cap});
    });
  }};
}

}  // namespace accel
