#include "cpu/fma.h"  // first

#include "depthwise.h"

#include <algorithm>
#include <vector>

#include "cpu/simd.h"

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

  V read(const float* source) const {
    if (lanes == kLanes<float>) return load<V>(source);
    V value{};
    std::memcpy(&value, source, lanes * sizeof(float));
    return value;
  }

  void write(float* target, V value) const {
    lanes == kLanes<float> ? store(target, value) : void(std::memcpy(target, &value, lanes * sizeof(float)));
  }

  // Its cells of `maps` and `margin` more on each side, which are zero outside the image, in rows of `pitch`.
  const V* copy(const float* maps, int margin, std::vector<V>& room) const {
    room.assign((rows + 2 * margin) * pitch, V{});
    for (int64_t y = std::max<int64_t>(-margin, -top); y < std::min(rows + margin, input.height - top); ++y) {
      const float* source = maps + offset(y, 0);
      V* target = &room[(y + margin) * pitch + margin];
      for (int64_t x = 0, width = input.width, step = input.channels; x < width; ++x)
        target[x] = read(source + x * step);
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
      body(Band{input, number, number / down, top, std::min<int64_t>(kBandRows, input.height - top), channel, lanes,
                pitch});
    }
  });
}

thread_local std::vector<V> input_room, gradient_room;

}  // namespace

void convolve(const Maps& input, const float* filters, const float* bias, float* output) {
  for_each_band(input, [&](const Band band) {
    const V* cells = band.copy(input.data, kMargin, input_room);
    const V start = bias ? band.read(bias + band.channel) : V{};
    V filter[kSide * kSide];
    for (int tap = 0; tap < kSide * kSide; ++tap)
      filter[tap] = band.read(filters + tap * input.channels + band.channel);
    for (int64_t y = 0; y < band.rows; ++y) {
      for (int64_t x = 0; x < input.width; x += kStep) {
        V sums[kStep];
        for (V& sum : sums) sum = start;
#pragma GCC unroll 1
        for (int i = 0; i < kSide; ++i) {
          const V* row = cells + (y + i) * band.pitch + x;
#pragma GCC unroll 7
          for (int j = 0; j < kSide; ++j) {
#pragma GCC unroll 7
            for (int n = 0; n < kStep; ++n) sums[n] += filter[i * kSide + j] * row[n + j];
          }
        }
        float* target = output + band.offset(y, x);
#pragma GCC unroll 7
        for (int n = 0; n < kStep; ++n) {
          if (x + n < input.width) band.write(target + n * input.channels, sums[n]);
        }
      }
    }
  });
}

void correlate(const Maps& input, const float* gradient, float* shares) {
  for_each_band(input, [&](const Band band) {
    const V *cells = band.copy(input.data, kMargin, input_room), *gradients = band.copy(gradient, 0, gradient_room);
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
      for (int j = 0; j < kSide; ++j) band.write(target + j * input.channels, sums[j]);
    }
  });
}

}  // namespace detlight::depthwise
