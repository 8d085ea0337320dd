// The runs of one session that may have work queued on the device.
#pragma once

#include <mutex>
#include <set>
#include <thread>

namespace oa::plugin {

// ONNX Runtime 1.24 to 1.26 do not report the end of a run that an exception has cut short, so nothing may wait for
// that. Such a run counts until its thread ends another.
class Runs {
 public:
  // False if this thread's last run never ended.
  bool Start() {
    const std::lock_guard lock(mutex_);
    return threads_.insert(std::this_thread::get_id()).second;
  }
  void End() {
    const std::lock_guard lock(mutex_);
    threads_.erase(std::this_thread::get_id());
  }
  bool Overlap() const {
    const std::lock_guard lock(mutex_);
    return threads_.size() > 1;
  }

 private:
  mutable std::mutex mutex_;
  std::set<std::thread::id> threads_;
};

}  // namespace oa::plugin
