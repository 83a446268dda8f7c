#include <algorithm>
#include <cfloat>

#include "cpu/simd.h"
#include "roi.h"

namespace detlight {
namespace {

constexpr int kCacheLineChannels = 16;

template <class T>
void pool_region(const RoiTask<T, Pool>& task, int64_t k) {
  const Region<T> region = task.region(k);
  if (region.kind != Row::kUsable) {
    const int64_t begin = task.bin_offset(k, 0, 0), end = task.bin_offset(k + 1, 0, 0);
    std::fill(task.pooled + begin, task.pooled + end, region.fill());
    return std::fill(task.method.argmax + begin, task.method.argmax + end, -1);
  }
  const auto y_axis = task.y_axis(region), x_axis = task.x_axis(region);
  const T* map = task.cell(region.level, region.image, 0, 0);
  const int width = task.maps[region.level].width;
  const int64_t channels = task.channels;
  for (int row = 0; row < task.rows; ++row) {
    for (int column = 0; column < task.columns; ++column) {
      const Span ys = y_axis.cells(row), xs = x_axis.cells(column);
      const T lowest = ys.begin < ys.end && xs.begin < xs.end ? -FLT_MAX : 0;
      T* bin = task.pooled + task.bin_offset(k, row, column);
      int32_t* argmax = task.method.argmax + task.bin_offset(k, row, column);
      sweep_channels<T, 4>(channels, [&](int c, auto block) {
        using V = Vec<T, block.lanes>;
        using Places = IntVec<T, block.lanes>;
        using StoredPlaces = Vec<int32_t, block.lanes>;
        V best[block.count];
        Places where[block.count];
        for (int v = 0; v < block.count; ++v) best[v] = lowest - V{}, where[v] = Places{} - 1;
        for (int y = ys.begin; y < ys.end; ++y) {
          for (int place = y * width + xs.begin; place < y * width + xs.end; ++place) {
            for (int v = 0; v < block.count; ++v) {
              const V value = load<V>(map + place * channels + c + v * block.lanes);
              const Places better = value > best[v];
              where[v] = better ? Places{} + place : where[v];
              best[v] = better ? value : best[v];
            }
          }
        }
        for (int v = 0; v < block.count; ++v) {
          store(bin + c + v * block.lanes, best[v]);
          store(argmax + c + v * block.lanes, __builtin_convertvector(where[v], StoredPlaces));
        }
      });
    }
  }
}

}  // namespace

template <class T, class Method>
void run_forward(const RoiTask<T, Method>& task) {
  parallel_for(task.count, [&](int64_t k) { pool_region(task, k); });
}

// Each channel belongs to one thread, so there are no atomics and the sums do not depend on the thread count.
template <class T, class Method>
void run_backward(const RoiTask<T, Method>& task) {
  for (int level = 0; level < task.level_count; ++level) {
    const int64_t row_size = int64_t(task.maps[level].width) * task.channels;
    parallel_for(int64_t(task.images) * task.maps[level].height,
                 [&](int64_t row) { std::fill_n(task.maps[level].data + row * row_size, row_size, T(0)); });
  }
  const int64_t channels = task.channels, bins = int64_t(task.rows) * task.columns;
  const int64_t share = divide_up(channels, thread_count() * kCacheLineChannels) * kCacheLineChannels;
  parallel_for(divide_up(channels, share), [&](int64_t part) {
    const int64_t begin = part * share, end = smaller(channels, begin + share);
    for (int64_t k = 0; k < task.count; ++k) {
      const Region<T> region = task.region(k);
      if (region.kind != Row::kUsable) continue;
      T* map = task.cell(region.level, region.image, 0, 0);
      for (int64_t bin = k * bins; bin < (k + 1) * bins; ++bin) {
        const int32_t* argmax = task.method.argmax + bin * channels;
        const T* gradient = task.pooled + bin * channels;
        for (int64_t c = begin; c < end; ++c) {
          if (argmax[c] >= 0) map[argmax[c] * channels + c] += gradient[c];
        }
      }
    }
  });
}

template void run_forward(const RoiTask<float, Pool>&);
template void run_forward(const RoiTask<double, Pool>&);
template void run_backward(const RoiTask<float, Pool>&);
template void run_backward(const RoiTask<double, Pool>&);

}  // namespace detlight
