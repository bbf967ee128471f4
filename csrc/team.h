// Threads that stay together for a whole forward pass, whose steps are too short to start them
// one by one. The leader never waits for a helper that holds no task, so a busy machine slows a
// pass and does not stall it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace accel {

class Team {
 public:
  // Runs `body` on the calling thread, with up to `threads - 1` helpers. They come from OpenMP,
  // so they are torch's own threads and not rivals of them.
  static void lead(int threads, const std::function<void(Team&)>& body);

  int size() const { return shares_.size(); }

  // Calls task(i, thread) for each i below `count`, and prepare(thread) before a thread's first.
  // Neither may throw.
  void for_each(int64_t count, const std::function<void(int64_t, int)>& task,
                const std::function<void(int)>& prepare = {});

 private:
  // Each thread starts on its own run of tasks, which keeps its reads sequential, and then takes
  // what is left of the others'.
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  static constexpr int64_t kIdle = 0, kDismissed = -1;

  explicit Team(int threads) : shares_(threads) {}
  void work(int thread);
  void help(int thread);

  std::vector<Share> shares_;
  const std::function<void(int64_t, int)>* task_ = nullptr;
  const std::function<void(int)>* prepare_ = nullptr;
  int64_t jobs_started_ = 0;
  alignas(64) std::atomic<int64_t> open_job_{kIdle};
  alignas(64) std::atomic<int> helping_{0};
};

}  // namespace accel
