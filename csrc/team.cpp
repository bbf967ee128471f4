#include "team.h"

#include <exception>
#include <thread>
#include <utility>
#if defined(_OPENMP)
#include <omp.h>
#endif

namespace accel {
namespace {

template <class Condition>
void wait_until(Condition done) {
  constexpr int kSpinsBeforeYielding = 2000;
  for (int spins = 0; !done();) {
    if (spins == kSpinsBeforeYielding) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

}  // namespace

void Team::lead(int threads, const std::function<void(Team&)>& body) {
  Team team(threads);
#if defined(_OPENMP)
  std::exception_ptr failure;  // An exception may not leave a parallel region.
#pragma omp parallel num_threads(threads)
  if (omp_get_thread_num() == 0) {
    try {
      body(team);
    } catch (...) {
      failure = std::current_exception();
    }
    team.open_job_ = kDismissed;
  } else {
    team.help(omp_get_thread_num());
  }
  if (failure) std::rethrow_exception(failure);
#else
  body(team);
#endif
}

void Team::for_each(int64_t count, const std::function<void(int64_t, int)>& task,
                    const std::function<void(int)>& prepare) {
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(count * thread / size(), std::memory_order_relaxed);
    shares_[thread].end = count * (thread + 1) / size();
  }
  task_ = &task;
  prepare_ = &prepare;
  open_job_ = ++jobs_started_;
  work(0);
  open_job_ = kIdle;
  wait_until([&] { return helping_ == 0; });
}

void Team::work(int thread) {
  bool prepared = !*prepare_;
  for (int turn = 0; turn < size(); ++turn) {
    Share& share = shares_[(thread + turn) % size()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
      if (index >= share.end) break;
      if (!std::exchange(prepared, true)) (*prepare_)(thread);
      (*task_)(index, thread);
    }
  }
}

void Team::help(int thread) {
  for (int64_t job = kIdle, last = kIdle;; last = job) {
    wait_until([&] { return (job = open_job_) != kIdle && job != last; });
    if (job == kDismissed) return;
    // Sign in, then look again: either the leader sees us, or we see that the job has closed.
    ++helping_;
    if (open_job_ == job) work(thread);
    --helping_;
  }
}

}  // namespace accel
