// A bin's weights are worked out once, and then swept over the channels, which lie next to each other in memory.
#include <algorithm>
#include <vector>

#include "cpu/regions.h"
#include "cpu/storage.h"

namespace detlight {
namespace {

constexpr int kBandRows = 4;                        // a band of a gradient map should stay in the cache
constexpr int kSums = kVectorBytes == 64 ? 16 : 8;  // half of the vector registers

// A place in memory to read from or add to, and its weight.
template <class T>
struct Tap {
  int64_t offset;
  T weight;
};

// The cells that each bin reads along one axis. Samples that share a cell are merged, which saves up to half the reads.
template <class T>
class AxisTaps {
 public:
  struct Range {
    const Tap<T>*first, *last;
    const Tap<T>* begin() const { return first; }
    const Tap<T>* end() const { return last; }
  };

  AxisTaps() = default;
  AxisTaps(const Align::Axis<T>& axis, int bins) : starts_(bins + 1) {
    taps_.reserve(4 * bins);
    for (int bin = 0; bin < bins; ++bin) {
      const Span samples = axis.samples(bin);
      for (int i = samples.begin; i < samples.end; ++i) {
        const auto sample = axis.sample(bin, i);
        if (!sample.inside) continue;
        add(bin, sample.low, sample.low_weight);
        add(bin, sample.high, sample.high_weight);
      }
      starts_[bin + 1] = taps_.size();
    }
  }

  Range operator[](int bin) const { return {taps_.data() + starts_[bin], taps_.data() + starts_[bin + 1]}; }

 private:
  void add(int bin, int cell, T weight) {
    if (weight == 0) return;
    for (int i = larger<int>(starts_[bin], int(taps_.size()) - 2); i < int(taps_.size()); ++i) {
      if (taps_[i].offset == cell) return void(taps_[i].weight += weight);
    }
    taps_.push_back({cell, weight});
  }

  std::vector<Tap<T>> taps_;
  std::vector<int> starts_;
};

template <class F, class T = Sum<F>>
void pool_region(const RoiTask<F, Align>& task, int64_t k) {
  const Region<T> region = task.region(k);
  const int channels = task.channels;
  if (region.kind != Row::kUsable) {
    F filler;
    write(&filler, Vec<T, 1>{region.fill()});
    return std::fill(task.pooled + task.bin_offset(k, 0, 0), task.pooled + task.bin_offset(k + 1, 0, 0), filler);
  }
  const AxisTaps<T> ys(task.y_axis(region), task.rows), xs(task.x_axis(region), task.columns);
  const F* map = task.cell(region.level, region.image, 0, 0);
  const int64_t width = task.maps[region.level].width;
  for (int row = 0; row < task.rows; ++row) {
    for (int column = 0; column < task.columns; ++column) {
      const auto y_taps = ys[row], x_taps = xs[column];
      F* bin = task.pooled + task.bin_offset(k, row, column);
      prefetch_later_bin(bin, channels, channels);
      sweep_channels<T, kSums>(channels, [&](int c, auto block) {
        using V = Vec<T, block.lanes>;
        V sums[block.count] = {};
        for (const Tap<T>& y : y_taps) {
          for (const Tap<T>& x : x_taps) {
            const F* cell = map + (y.offset * width + x.offset) * channels + c;
            const T weight = y.weight * x.weight;
            for (int v = 0; v < block.count; ++v) sums[v] += weight * read<block.lanes>(cell + v * block.lanes);
          }
        }
        for (int v = 0; v < block.count; ++v) write(bin + c + v * block.lanes, sums[v]);
      });
    }
  }
}

template <class T>
struct RegionTaps {
  int64_t k;
  Span rows;
  AxisTaps<T> ys, xs;
};

// Adds one RoI's gradient to one row of a map. The bins above each other are summed first, and spread once.
template <class T>
void spread_over_row(const RoiTask<T, Align>& task, const RegionTaps<T>& region, int y, T* row,
                     std::vector<Tap<T>>& sources) {
  sources.clear();
  for (int bin = 0; bin < task.rows; ++bin) {
    for (const Tap<T>& tap : region.ys[bin]) {
      if (tap.offset == y) sources.push_back({task.bin_offset(region.k, bin, 0), tap.weight});
    }
  }
  if (sources.empty()) return;
  const int64_t channels = task.channels;
  for (int column = 0; column < task.columns; ++column) {
    const T* gradient = task.pooled + column * channels;
    const auto cells = region.xs[column];
    for (const Tap<T>& tap : sources) prefetch_later_bin(gradient + tap.offset, channels, channels);
    sweep_channels<T, kSums>(channels, [&](int c, auto block) {
      using V = Vec<T, block.lanes>;
      V sums[block.count] = {};
      for (const Tap<T>& tap : sources) {
        for (int v = 0; v < block.count; ++v)
          sums[v] += tap.weight * load<V>(gradient + tap.offset + c + v * block.lanes);
      }
      for (const Tap<T> tap : cells) {
        T* cell = row + tap.offset * channels + c;
        for (int v = 0; v < block.count; ++v, cell += block.lanes) store(cell, load<V>(cell) + tap.weight * sums[v]);
      }
    });
  }
}

}  // namespace

template <class T, class Method>
void run_forward(const RoiTask<T, Method>& task) {
  pool_regions(task, [&](int64_t k) { pool_region(task, k); });
}

// Each band of rows belongs to one thread, so there are no atomics and the sums do not depend on the thread count.
template <class T, class Method>
void run_backward(const RoiTask<T, Method>& task) {
  std::vector<std::vector<RegionTaps<T>>> regions_by_map(task.map_count());
  for (int64_t k = 0; k < task.count; ++k) {
    const Region<T> region = task.region(k);
    if (region.kind != Row::kUsable) continue;
    const auto y_axis = task.y_axis(region);
    regions_by_map[task.map_number(region.level, region.image)].push_back(
        {k, y_axis.footprint(task.rows), {y_axis, task.rows}, {task.x_axis(region), task.columns}});
  }

  struct Band {
    int level, image, top, bottom;
  };
  std::vector<Band> bands;
  for (int level = task.level_count - 1; level >= 0; --level) {
    for (int image = 0, height = task.maps[level].height; image < task.images; ++image) {
      for (int top = 0; top < height; top += kBandRows)
        bands.push_back({level, image, top, smaller(top + kBandRows, height)});
    }
  }
  parallel_for(bands.size(), [&](int64_t i) {
    const auto [level, image, top, bottom] = bands[i];
    std::fill(task.cell(level, image, top, 0), task.cell(level, image, bottom, 0), T(0));
    std::vector<Tap<T>> sources;
    for (const RegionTaps<T>& region : regions_by_map[task.map_number(level, image)]) {
      for (int y = larger(top, region.rows.begin); y < smaller(bottom, region.rows.end); ++y) {
        spread_over_row(task, region, y, task.cell(level, image, y, 0), sources);
      }
    }
  });
}

template void run_forward(const RoiTask<BFloat16, Align>&);
template void run_forward(const RoiTask<float, Align>&);
template void run_forward(const RoiTask<double, Align>&);
template void run_backward(const RoiTask<float, Align>&);
template void run_backward(const RoiTask<double, Align>&);

}  // namespace detlight
