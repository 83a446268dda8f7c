// What RoIAlign and RoIPool share. Both wait for memory more than they compute.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "roi.h"
#include "transpose.h"

namespace detlight {

// Asks for `count` channels of a bin that will be needed soon.
template <class T>
void prefetch_later_bin(const T* bin, int64_t channels, int count) {
  constexpr int kBinsAhead = 2, kCacheLine = 64 / sizeof(T);
  for (int c = 0; c < count; c += kCacheLine) __builtin_prefetch(bin + kBinsAhead * channels + c);
}

// The RoIs' numbers with neighbours together, as those share cached cells.
template <class F, class Method, class T = Sum<F>>
std::vector<int64_t> regions_by_place(const RoiTask<F, Method>& task) {
  constexpr int kBandRows = 16;
  std::vector<std::tuple<int, int, int, T>> places(task.count);
  std::vector<int64_t> order(task.count);
  for (int64_t k = 0; k < task.count; ++k) {
    const Region<T> r = task.region(k);
    order[k] = k, places[k] = {r.level, r.image, int((r.y1 + r.y2) / (2 * kBandRows)), r.x1 + r.x2};
  }
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return places[a] < places[b]; });
  return order;
}

// Calls pool(k), which writes channels last, for each RoI.
template <class T, class Method, class PoolRegion>
void pool_regions(const RoiTask<T, Method>& task, const PoolRegion& pool) {
  const std::vector<int64_t> order = regions_by_place(task);
  parallel_for(task.count, [&](int64_t i) {
    const int64_t k = order[i];
    pool(k);
    if constexpr (std::is_floating_point_v<T>) {
      if (!task.channels_first) return;
      T* result = task.pooled + task.bin_offset(k, 0, 0);
      const std::vector<T> bins(result, task.pooled + task.bin_offset(k + 1, 0, 0));
      transpose_columns<T>({1, task.rows * task.columns, task.channels, bins.data(), result}, 0, 0, task.channels);
    }
  });
}

}  // namespace detlight
