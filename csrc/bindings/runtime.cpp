#include "runtime.h"

#include <sys/mman.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

#include <atomic>

namespace detlight {

int thread_count() {
  uint32_t count;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&count));
  return count;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  if (count == 1) return body(0);
  std::atomic<int64_t> next = 0;
  auto work = [&] {
    for (int64_t index = next++; index < count; index = next++) body(index);
  };
  const auto start = [](int64_t, int64_t, void* context) { (*static_cast<decltype(work)*>(context))(); };
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, start, &work));
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = divide_up(address, kHugePage) * kHugePage, end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

#ifdef USE_CUDA
void* current_stream() {
  int32_t device;
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_device_index(&device));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return stream;
}
#endif

}  // namespace detlight
