// A CUDA build of torch has claimed allocator options that torch_npu claims too, and a second
// claim aborts the process.

#include <string>
#include <unordered_set>

namespace c10::CachingAllocator {
class AcceleratorAllocatorConfig {
 public:
  static std::unordered_set<std::string> &getMutableKeys();
};
}  // namespace c10::CachingAllocator

extern "C" void release_allocator_keys() {
  auto &claimed = c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys();
  for (const char *key : {"per_process_memory_fraction", "pinned_reserve_segment_size_mb"}) {
    claimed.erase(key);
  }
}
