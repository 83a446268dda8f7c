#include <algorithm>
#include <cfloat>

#include "cpu/regions.h"
#include "cpu/simd.h"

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
      prefetch_later_bin(bin, channels, channels), prefetch_later_bin(argmax, channels, channels);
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

// Adds one RoI's gradient to `count` channels of its map, from channel `first` on.
template <class T>
void spread_region(const RoiTask<T, Pool>& task, int64_t k, int first, int count) {
  const Region<T> region = task.region(k);
  if (region.kind != Row::kUsable) return;
  const auto y_axis = task.y_axis(region), x_axis = task.x_axis(region);
  T* map = task.cell(region.level, region.image, 0, 0) + first;
  const int width = task.maps[region.level].width;
  const int64_t channels = task.channels;
  for (int row = 0; row < task.rows; ++row) {
    for (int column = 0; column < task.columns; ++column) {
      const Span ys = y_axis.cells(row), xs = x_axis.cells(column);
      const T* gradient = task.pooled + task.bin_offset(k, row, column) + first;
      const int32_t* argmax = task.method.argmax + task.bin_offset(k, row, column) + first;
      prefetch_later_bin(gradient, channels, count), prefetch_later_bin(argmax, channels, count);
      // A vector visits every cell of the bin, so in a large bin single channels are quicker.
      if ((ys.end - ys.begin) * (xs.end - xs.begin) > 4 * kLanes<T>) {
        for (int c = 0; c < count; ++c) {
          if (argmax[c] >= 0) map[argmax[c] * channels + c] += gradient[c];
        }
        continue;
      }
      sweep_channels<T, 4>(count, [&](int c, auto block) {
        using V = Vec<T, block.lanes>;
        using Places = IntVec<T, block.lanes>;
        using StoredPlaces = Vec<int32_t, block.lanes>;
        V values[block.count];
        Places where[block.count];
        for (int v = 0; v < block.count; ++v) {
          values[v] = load<V>(gradient + c + v * block.lanes);
          where[v] = __builtin_convertvector(load<StoredPlaces>(argmax + c + v * block.lanes), Places);
        }
        for (int y = ys.begin; y < ys.end; ++y) {
          for (int place = y * width + xs.begin; place < y * width + xs.end; ++place) {
            T* cell = map + place * channels + c;
            for (int v = 0; v < block.count; ++v, cell += block.lanes)
              store(cell, load<V>(cell) + (where[v] == place ? values[v] : V{}));
          }
        }
      });
    }
  }
}

}  // namespace

template <class T, class Method>
void run_forward(const RoiTask<T, Method>& task) {
  pool_regions(task, [&](int64_t k) { pool_region(task, k); });
}

// Each channel belongs to one thread, so there are no atomics and the sums do not depend on the thread count.
template <class T, class Method>
void run_backward(const RoiTask<T, Method>& task) {
  for (int level = 0; level < task.level_count; ++level) {
    const int64_t row_size = int64_t(task.maps[level].width) * task.channels;
    parallel_for(int64_t(task.images) * task.maps[level].height,
                 [&](int64_t row) { std::fill_n(task.maps[level].data + row * row_size, row_size, T(0)); });
  }
  const std::vector<int64_t> order = regions_by_place(task);
  const int share = divide_up(task.channels, thread_count() * kCacheLineChannels) * kCacheLineChannels;
  parallel_for(divide_up(task.channels, share), [&](int part) {
    for (const int64_t k : order) spread_region(task, k, part * share, smaller(share, task.channels - part * share));
  });
}

template void run_forward(const RoiTask<float, Pool>&);
template void run_forward(const RoiTask<double, Pool>&);
template void run_backward(const RoiTask<float, Pool>&);
template void run_backward(const RoiTask<double, Pool>&);

}  // namespace detlight
