// RoIAlign and RoIPool over a feature pyramid. Both are separable, so their geometry is written for one axis.
#pragma once

#include "box.h"

namespace detlight {

constexpr int kMaxLevels = 8;
constexpr float kMaxCoordinate = 1 << 24;  // in cells; float32 cannot tell neighbours apart beyond this

struct Span {
  int begin, end;
  HOST_DEVICE bool meets(int first, int count) const { return begin < first + count && end > first; }
};

// RoIAlign (He et al., 2017): a bin is the mean of a grid of bilinear samples.
struct Align {
  int sampling_ratio;  // samples a bin and axis; if not positive, about one a cell
  bool aligned;

  template <class T>
  struct Axis {
    T start, bin_size;
    int grid, size;

    struct Sample {
      bool inside;
      int low, high;
      T low_weight, high_weight;
    };

    HOST_DEVICE Axis(const Align& method, T low, T high, int bins, int cells) : size(cells) {
      const T offset = method.aligned ? T(0.5) : T(0);
      start = low - offset;
      const T length = high - offset - start;
      bin_size = (method.aligned ? length : larger(length, T(1))) / bins;
      grid = method.sampling_ratio > 0 ? method.sampling_ratio : larger(0, int(std::ceil(bin_size)));
    }

    // The samples worth visiting: a box far larger than the map must not take time in proportion.
    HOST_DEVICE Span samples(int bin) const {
      if (grid < 32 || bin_size < 32) return {0, grid};
      const T first = start + bin * bin_size, density = grid / bin_size, margin = 16;
      return {int(clamp(-first * density - margin, T(0), T(grid))),
              int(clamp((size - first) * density + margin, T(0), T(grid)))};
    }

    HOST_DEVICE Sample sample(int bin, int i) const {
      const T position = start + bin * bin_size + (i + T(0.5)) * bin_size / grid;
      const T clamped = clamp(position, T(0), T(size - 1)), share = T(1) / grid;
      const int low = int(clamped);
      const T fraction = clamped - low;
      return {position >= -1 && position <= size, low, smaller(low + 1, size - 1), (1 - fraction) * share,
              fraction * share};
    }

    HOST_DEVICE T weight(int bin, int cell) const {
      const Span span = samples(bin);
      T total = 0;
      for (int i = span.begin; i < span.end; ++i) {
        const Sample s = sample(bin, i);
        if (s.inside) total += (s.low == cell ? s.low_weight : 0) + (s.high == cell ? s.high_weight : 0);
      }
      return total;
    }

    // Contains every cell that has a weight in any bin.
    HOST_DEVICE Span footprint(int bins) const {
      const T end = start + bins * bin_size;
      return {int(smaller(start, end)) - 2, int(larger(start, end)) + 3};
    }
  };
};

// RoIPool (Girshick, 2015): a bin is the maximum over whole cells.
struct Pool {
  int32_t* argmax;  // [K, rows, columns, C]: y * width + x of each maximum, or -1

  template <class T>
  struct Axis {
    T bin_size;
    int start, size;

    HOST_DEVICE Axis(const Pool&, T low, T high, int bins, int cells) : start(int(std::round(low))), size(cells) {
      bin_size = T(larger(int(std::round(high)) - start + 1, 1)) / bins;
    }

    HOST_DEVICE Span cells(int bin) const {
      return {clamp(start + int(std::floor(bin * bin_size)), 0, size),
              clamp(start + int(std::ceil((bin + 1) * bin_size)), 0, size)};
    }

    HOST_DEVICE T weight(int bin, int cell) const { return cells(bin).meets(cell, 1); }
    HOST_DEVICE Span footprint(int bins) const { return {cells(0).begin, cells(bins - 1).end}; }
  };
};

// A padded row, or a box that is not finite or absurdly large, is blank: zeros. A row that names a missing image or
// level is invalid: NaN, since a GPU cannot raise an error without waiting for the host. Neither has a gradient.
enum class Row { kUsable, kBlank, kInvalid };

template <class T>
struct Region {
  Row kind;
  int level, image;
  T x1, y1, x2, y2;  // in cells of its level

  HOST_DEVICE T fill() const { return kind == Row::kInvalid ? T(NAN) : T(0); }
};

template <class F>
struct Level {
  F* data;  // [B, height, width, C]
  int height, width;
  Sum<F> scale;
};

// The forward pass reads the maps and writes `pooled`; the backward pass reads `pooled` and writes the maps.
template <class F, class Method>
struct RoiTask {
  using T = Sum<F>;
  using Axis = typename Method::template Axis<T>;

  Method method;
  Level<F> maps[kMaxLevels];
  int level_count, images, channels, rows, columns;
  int64_t count;
  const T* rois;          // [K, 5]: image, x1, y1, x2, y2
  const int64_t* levels;  // [K], or null for level 0
  F* pooled;              // [K, rows, columns, C]
  bool channels_first;    // CPU forward only: `pooled` is [K, C, rows, columns] instead

  // CUDA backward only: a stable sort of the RoIs by `number_maps`, and room for where each map's RoIs start in it.
  const int32_t* sorted_maps;  // [K]
  const int64_t* order;        // [K]
  int32_t* map_starts;         // [map_count + 1]

  HOST_DEVICE int map_count() const { return level_count * images; }
  HOST_DEVICE int map_number(int level, int image) const { return level * images + image; }

  HOST_DEVICE Region<T> region(int64_t k) const {
    const T* roi = rois + 5 * k;
    const int64_t level = levels ? levels[k] : 0;
    if (level == -1) return {Row::kBlank};
    if (level < 0 || level >= level_count || !(roi[0] >= 0 && roi[0] < images)) return {Row::kInvalid};
    const Level<F>& map = maps[level];
    const T x1 = roi[1] * map.scale, y1 = roi[2] * map.scale, x2 = roi[3] * map.scale, y2 = roi[4] * map.scale;
    const auto sane = [](T value) { return std::fabs(value) <= kMaxCoordinate; };
    if (!(sane(x1) && sane(y1) && sane(x2) && sane(y2)) || map.height == 0 || map.width == 0) return {Row::kBlank};
    return {Row::kUsable, int(level), int(roi[0]), x1, y1, x2, y2};
  }

  HOST_DEVICE Axis y_axis(const Region<T>& r) const { return Axis(method, r.y1, r.y2, rows, maps[r.level].height); }
  HOST_DEVICE Axis x_axis(const Region<T>& r) const { return Axis(method, r.x1, r.x2, columns, maps[r.level].width); }

  HOST_DEVICE F* cell(int level, int64_t image, int y, int x) const {
    const Level<F>& map = maps[level];
    return map.data + ((image * map.height + y) * map.width + x) * channels;
  }

  HOST_DEVICE int64_t bin_offset(int64_t k, int row, int column) const {
    return ((k * rows + row) * columns + column) * channels;
  }
};

template <class F, class Method>
void run_forward(const RoiTask<F, Method>& task);

// Writes every cell of every map, and sums in a fixed order.
template <class F, class Method>
void run_backward(const RoiTask<F, Method>& task);

// CUDA only: fills `numbers` [K] with the number of each RoI's map, or with `map_count` if it has no gradient.
template <class F, class Method>
void number_maps(const RoiTask<F, Method>& task, int32_t* numbers);

}  // namespace detlight
