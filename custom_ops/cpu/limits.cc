#include "cpu/limits.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <algorithm>
#include <chrono>
#include <cstring>
#include <future>
#include <limits>
#include <memory>
#include <new>
#include <vector>

#include "core/error.h"
#include "cpu/isa.h"

namespace oa::cpu {
namespace {

constexpr int kTries = 3;
constexpr int kMaxThreads = 1024;
constexpr size_t kShareAlignment = 4096;
constexpr std::align_val_t kHugePage{2 << 20};
constexpr size_t kBytesPerTry = size_t{512} << 20;  // for each thread: a sustained rate, not a lucky burst

void CheckThreads(int threads) {
  if (threads < 1 || threads > kMaxThreads) Reject("threads must be in [1, ", kMaxThreads, "], but is ", threads);
}

// The shortest time in which `threads` threads all did work(thread).
template <class Work>
double BestSeconds(int threads, int tries, Work work) {
  double best = std::numeric_limits<double>::infinity();
  for (int attempt = 0; attempt < tries; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::future<void>> others;
    for (int thread = 1; thread < threads; ++thread) others.push_back(std::async(std::launch::async, work, thread));
    work(0);
    for (auto& other : others) other.get();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

// Memory with an equal share for each thread, on huge pages where the system grants them, as NumPy's arrays are.
class SharedBuffer {
 public:
  SharedBuffer(size_t bytes, int threads) : threads_(threads) {
    constexpr size_t kMaxBytes = size_t{1} << 40;
    CheckThreads(threads);
    share_ = bytes / threads / kShareAlignment * kShareAlignment;
    if (share_ == 0 || bytes > kMaxBytes) {
      Reject("bytes must be in [", threads * kShareAlignment, ", ", kMaxBytes, "], but is ", bytes);
    }
    data_.reset(static_cast<char*>(operator new(RoundUp(bytes, size_t(kHugePage)), kHugePage, std::nothrow)));
    if (!data_) Fail("out of memory for a buffer of ", bytes, " bytes");
#ifdef MADV_HUGEPAGE
    madvise(data_.get(), bytes, MADV_HUGEPAGE);
#endif
    BestSeconds(threads, 1, [&](int thread) { std::memset(Share(thread), 1, share_); });
  }

  char* Share(int thread) const { return data_.get() + thread * share_; }

  // GB/s, if pass(thread, bytes) goes once over a thread's share.
  template <class Pass>
  double Rate(Pass pass) const {
    const size_t passes = CeilDiv(kBytesPerTry, share_);
    const double seconds = BestSeconds(threads_, kTries, [&](int thread) {
      for (size_t i = 0; i < passes; ++i) pass(thread, share_);
    });
    return 1e-9 * passes * share_ * threads_ / seconds;
  }

 private:
  int threads_;
  size_t share_;
  std::unique_ptr<char, void (*)(void*)> data_{nullptr, [](void* data) { operator delete(data, kHugePage); }};
};

}  // namespace

double MeasureFma(const std::string& isa, int threads) {
  constexpr int64_t kRounds = 10'000'000;
  CheckThreads(threads);
  const auto multiply_add = FindIsa(isa, "isa").multiply_add;
  const double operations = multiply_add(1) * kRounds * threads;
  return 1e-9 * operations / BestSeconds(threads, kTries, [&](int) { multiply_add(kRounds); });
}

double MeasureRead(size_t bytes, int threads) {
  const auto read = FindIsa(AvailableIsas().front(), "isa").read;
  const SharedBuffer buffer(bytes, threads);
  double best = 0;
  // Some processors fetch more at once from several streams.
  for (const int streams : {1, 2, 4}) {
    best = std::max(best, buffer.Rate([&](int thread, size_t share) { read(buffer.Share(thread), share, streams); }));
  }
  return best;
}

double MeasureCopy(size_t bytes, int threads) {
  const SharedBuffer from(bytes, threads), to(bytes, threads);
  return from.Rate([&](int thread, size_t share) { std::memcpy(to.Share(thread), from.Share(thread), share); });
}

}  // namespace oa::cpu
