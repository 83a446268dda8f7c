#include "cpu/fma.h"  // first

#include "depthwise.h"

#include <algorithm>
#include <vector>

#include "cpu/storage.h"

namespace detlight::depthwise {
namespace {

using V = Vec<float>;
constexpr int kMargin = kSide / 2, kStep = 7;  // kStep sums and a row of the filter fill AVX2's registers

// A few rows of one image, in one vector of channels.
struct Band {
  const Maps& input;
  int64_t number, image, top, rows, channel, lanes, pitch;

  int64_t offset(int64_t y, int64_t x) const {
    return ((image * input.height + top + y) * input.width + x) * input.channels + channel;
  }

  // Its cells of `maps` and `margin` more on each side, which are zero outside the image, in rows of `pitch`.
  template <class Stored>
  const V* copy(const Stored* maps, int margin, std::vector<V>& room) const {
    room.assign((rows + 2 * margin) * pitch, V{});
    for (int64_t y = std::max<int64_t>(-margin, -top); y < std::min(rows + margin, input.height - top); ++y) {
      const Stored* source = maps + offset(y, 0);
      V* target = &room[(y + margin) * pitch + margin];
      for (int64_t x = 0, width = input.width, step = input.channels; x < width; ++x)
        target[x] = read<kLanes<float>>(source + x * step, lanes);
    }
    return room.data();
  }
};

template <class Body>
void for_each_band(const Maps& input, const Body& body) {
  const int64_t vectors = divide_up(input.channels, kLanes<float>), down = divide_up(input.height, kBandRows);
  const int64_t pitch = divide_up(input.width, kStep) * kStep + 2 * kMargin;
  // A task takes several vectors, so that threads seldom write to the same cache line.
  const int64_t share = 8, groups = divide_up(vectors, share);
  parallel_for(band_count(input) * groups, [&](int64_t task) {
    const int64_t number = task / groups, top = number % down * kBandRows, first = task % groups * share;
    for (int64_t vector = first; vector < std::min(vectors, first + share); ++vector) {
      const int64_t channel = vector * kLanes<float>,
                    lanes = std::min<int64_t>(kLanes<float>, input.channels - channel);
      const int64_t rows = std::min<int64_t>(kBandRows, input.height - top);
      input.values.visit(
          [&](auto* maps) { body(Band{input, number, number / down, top, rows, channel, lanes, pitch}, maps); });
    }
  });
}

thread_local std::vector<V> input_room, gradient_room;

}  // namespace

void convolve(const Maps& input, const float* filters, const Epilogue& given, void* output) {
  for_each_band(input, [&](const Band band, auto* maps) {
    const V* cells = band.copy(maps, kMargin, input_room);
    const Epilogue epilogue = given;  // a copy cannot be aliased, and so stays in registers
    const auto result = static_cast<decltype(maps)>(output);
    V filter[kSide * kSide];
    for (int tap = 0; tap < kSide * kSide; ++tap)
      filter[tap] = read<kLanes<float>>(filters + tap * input.channels + band.channel, band.lanes);
    for (int64_t y = 0; y < band.rows; ++y) {
      for (int64_t x = 0; x < input.width; x += kStep) {
        V sums[kStep] = {};
#pragma GCC unroll 1
        for (int i = 0; i < kSide; ++i) {
          const V* row = cells + (y + i) * band.pitch + x;
#pragma GCC unroll 7
          for (int j = 0; j < kSide; ++j) {
#pragma GCC unroll 7
            for (int n = 0; n < kStep; ++n) sums[n] += filter[i * kSide + j] * row[n + j];
          }
        }
        const int64_t first = band.offset(y, x), step = input.channels, count = input.width - x;
#pragma GCC unroll 7
        for (int n = 0; n < kStep; ++n) {
          if (n < count) finish(epilogue, sums[n], band.channel, result, first + n * step, band.lanes);
        }
      }
    }
  });
}

void correlate(const Maps& input, const void* gradient, float* shares) {
  for_each_band(input, [&](const Band band, const auto* maps) {
    const V* cells = band.copy(maps, kMargin, input_room);
    const V* gradients = band.copy(static_cast<decltype(maps)>(gradient), 0, gradient_room);
    for (int i = 0; i < kSide; ++i) {
      V sums[kSide] = {};
      for (int64_t y = 0; y < band.rows; ++y) {
        const V *row = cells + (y + i) * band.pitch, *factors = gradients + y * band.pitch;
        for (int64_t x = 0; x < input.width; ++x) {
#pragma GCC unroll 7
          for (int j = 0; j < kSide; ++j) sums[j] += factors[x] * row[x + j];
        }
      }
      float* target = shares + (band.number * kSide + i) * kSide * input.channels + band.channel;
#pragma GCC unroll 7
      for (int j = 0; j < kSide; ++j) write(target + j * input.channels, sums[j], band.lanes);
    }
  });
}

}  // namespace detlight::depthwise
