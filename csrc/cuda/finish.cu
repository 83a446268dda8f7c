// One thread for each pack of channels.
#include "finish.h"

#include "cuda/device.cuh"

namespace detlight {
namespace {

constexpr int kThreads = 256;

template <class F, int Width>
__global__ void __launch_bounds__(kThreads) finish_packs(const __grid_constant__ FinishTask<F> task) {
  const int64_t offset = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * Width;
  if (offset >= task.count) return;
  const auto values = load<Width>(task.values + offset);
  Pack<F, Width> addend = {};
  if (task.addend) addend = load<Width>(task.addend + offset);
  const auto bias = load<Width>(task.bias + offset % task.channels);
  Sum<F> sums[Width];
#pragma unroll
  for (int c = 0; c < Width; ++c) {
    sums[c] = values[c] + bias[c] + addend[c];
    if (task.relu && sums[c] < 0) sums[c] = 0;  // NaN stays
  }
  store(task.values + offset, sums);
}

}  // namespace

template <class F>
void run(const FinishTask<F>& task) {
  with_pack_width<F>(task.channels, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    launch(finish_packs<F, kWidth>, divide_up(task.count, kThreads * kWidth), 1, kThreads, task);
  });
}

template void run(const FinishTask<Half>&);
template void run(const FinishTask<BFloat16>&);
template void run(const FinishTask<float>&);
template void run(const FinishTask<double>&);

}  // namespace detlight
