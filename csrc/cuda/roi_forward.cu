// One block for each row of a RoI's bins. Neighbouring threads take neighbouring packs of channels.
#include <cfloat>

#include "cuda/device.cuh"
#include "roi.h"

namespace detlight {
namespace {

constexpr int kThreads = 128;

// One thread's channels in one map: cell y * width + x is at data + cell * stride.
template <class F>
struct Channels {
  const F* data;
  int64_t stride;
};

template <class F, class T, int Width>
__device__ __forceinline__ void pool_bin(const Channels<F>& map, const Align::Axis<T>& y_axis,
                                         const Align::Axis<T>& x_axis, int row, int column, T (&sums)[Width],
                                         int32_t (&)[Width]) {
  const Span ys = y_axis.samples(row), xs = x_axis.samples(column);
  for (int i = ys.begin; i < ys.end; ++i) {
    const auto y = y_axis.sample(row, i);
    if (!y.inside) continue;
    for (int j = xs.begin; j < xs.end; ++j) {
      const auto x = x_axis.sample(column, j);
      if (!x.inside) continue;
      const auto add = [&](int cell_y, int cell_x, T weight) {
        const auto pack = load<Width>(map.data + (cell_y * x_axis.size + cell_x) * map.stride);
#pragma unroll
        for (int c = 0; c < Width; ++c) sums[c] = std::fma(weight, pack[c], sums[c]);
      };
      add(y.low, x.low, y.low_weight * x.low_weight);
      add(y.low, x.high, y.low_weight * x.high_weight);
      add(y.high, x.low, y.high_weight * x.low_weight);
      add(y.high, x.high, y.high_weight * x.high_weight);
    }
  }
}

template <class F, class T, int Width>
__device__ __forceinline__ void pool_bin(const Channels<F>& map, const Pool::Axis<T>& y_axis,
                                         const Pool::Axis<T>& x_axis, int row, int column, T (&best)[Width],
                                         int32_t (&argmax)[Width]) {
  const Span ys = y_axis.cells(row), xs = x_axis.cells(column);
  if (ys.begin >= ys.end || xs.begin >= xs.end) return;
#pragma unroll
  for (int c = 0; c < Width; ++c) best[c] = -FLT_MAX;
  for (int y = ys.begin; y < ys.end; ++y) {
    for (int cell = y * x_axis.size + xs.begin; cell < y * x_axis.size + xs.end; ++cell) {
      const auto pack = load<Width>(map.data + cell * map.stride);
#pragma unroll
      for (int c = 0; c < Width; ++c) {
        if (pack[c] > best[c]) best[c] = pack[c], argmax[c] = cell;
      }
    }
  }
}

template <class F, class Method, int Width>
__global__ void __launch_bounds__(kThreads, 4) pool_regions(const __grid_constant__ RoiTask<F, Method> task) {
  const int64_t k = blockIdx.x / task.rows;
  const int row = blockIdx.x % task.rows, packs = task.channels / Width;
  const Region<Sum<F>> region = task.region(k);
  const auto y_axis = task.y_axis(region), x_axis = task.x_axis(region);
  for (int item = threadIdx.x; item < task.columns * packs; item += kThreads) {
    const int column = item / packs, channel = item % packs * Width;
    Sum<F> values[Width];
    int32_t argmax[Width];
#pragma unroll
    for (int c = 0; c < Width; ++c) values[c] = region.fill(), argmax[c] = -1;
    if (region.kind == Row::kUsable) {
      const Channels<F> map = {task.cell(region.level, region.image, 0, 0) + channel, task.channels};
      pool_bin(map, y_axis, x_axis, row, column, values, argmax);
    }
    const int64_t offset = task.bin_offset(k, row, column) + channel;
    store(task.pooled + offset, values);
    if constexpr (std::is_same_v<Method, Pool>) store(task.method.argmax + offset, argmax);
  }
}

}  // namespace

template <class F, class Method>
void run_forward(const RoiTask<F, Method>& task) {
  with_pack_width<F>(task.channels, [&](auto width) {
    launch(pool_regions<F, Method, decltype(width)::value>, task.count * task.rows, 1, kThreads, task);
  });
}

template void run_forward(const RoiTask<Half, Align>&);
template void run_forward(const RoiTask<BFloat16, Align>&);
template void run_forward(const RoiTask<float, Align>&);
template void run_forward(const RoiTask<double, Align>&);
template void run_forward(const RoiTask<Half, Pool>&);
template void run_forward(const RoiTask<BFloat16, Pool>&);
template void run_forward(const RoiTask<float, Pool>&);
template void run_forward(const RoiTask<double, Pool>&);

}  // namespace detlight
