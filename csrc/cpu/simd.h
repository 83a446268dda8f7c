// Portable vectors, on GCC's and Clang's vector extension. The CPU library is built once for each instruction set,
// and the compiler's flags set the width.
#pragma once

#include <cstring>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "box.h"

namespace detlight {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

// Integers with the lanes of Vec<T>, which is also what comparing two of those gives.
template <class T, int Lanes = kLanes<T>>
using IntVec = Vec<std::make_signed_t<Bits<T>>, Lanes>;

template <class V, class T>
V load(const T* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V, class T>
void store(T* destination, V value) {
  std::memcpy(destination, &value, sizeof value);
}

template <class T>
Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
Box<Vec<T>> splat_box(const Box<T>& box) {
  return {splat(box.x1), splat(box.y1), splat(box.x2), splat(box.y2)};
}

template <class T>
void set_lane(Box<Vec<T>>& boxes, int lane, const Box<T>& box) {
  boxes.x1[lane] = box.x1, boxes.y1[lane] = box.y1, boxes.x2[lane] = box.x2, boxes.y2[lane] = box.y2;
}

template <class T>
Box<T> get_lane(const Box<Vec<T>>& boxes, int lane) {
  return {boxes.x1[lane], boxes.y1[lane], boxes.x2[lane], boxes.y2[lane]};
}

template <class V, class Combine>
auto fold_lanes(V lanes, Combine combine) {
  auto result = lanes[0];
  for (size_t lane = 1; lane < sizeof lanes / sizeof result; ++lane) result = combine(result, lanes[lane]);
  return result;
}

template <class Mask>
bool any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#elif defined(__SSE2__)
  return _mm_movemask_ps(__m128(mask));
#else
  return fold_lanes(Vec<uint64_t>(mask), std::bit_or<>());
#endif
}

// A bit for each lane that is not zero, the first lane's lowest.
inline unsigned nonzero_lanes(Vec<uint32_t> values) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(values), __m512i(values));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(values != 0));
#else
  return fold_lanes((values != 0) & IntVec<float>{1, 2, 4, 8}, std::bit_or<>());
#endif
}

// Of 4 by 4 values.
template <class T>
void transpose_square(const T* source, int64_t source_stride, T* destination, int64_t destination_stride) {
  using V = Vec<T, 4>;
  V rows[4];
  for (int i = 0; i < 4; ++i) std::memcpy(rows + i, source + i * source_stride, sizeof(V));
  for (int round = 0; round < 2; ++round) {
    const V a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = V{a[0], c[0], a[1], c[1]}, rows[1] = V{a[2], c[2], a[3], c[3]};
    rows[2] = V{b[0], d[0], b[1], d[1]}, rows[3] = V{b[2], d[2], b[3], d[3]};
  }
  for (int i = 0; i < 4; ++i) std::memcpy(destination + i * destination_stride, rows + i, sizeof(V));
}

// For x <= 0, within two units in the last place. Below 1e-30 it gives 0, since denormal numbers are slow.
template <>
inline Vec<float> exponential(Vec<float> x) {
  constexpr float kLowest = -69, kRounder = 1.5f * (1 << 23), kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Vec<float> clamped = larger(splat(kLowest), x);
  const Vec<float> power = (clamped * float(M_LOG2E) + kRounder) - kRounder;
  const Vec<float> r = clamped - power * kLn2High - power * kLn2Low, r2 = r * r;
  const Vec<float> tail =
      (1.f / 2 + r * (1.f / 6)) + r2 * ((1.f / 24 + r * (1.f / 120)) + r2 * (1.f / 720 + r * (1.f / 5040)));
  const auto scale = Vec<float>((__builtin_convertvector(power, IntVec<float>) + 127) << 23);
  return x > kLowest ? (1 + (r + r2 * tail)) * scale : Vec<float>{};
}

template <>
inline Vec<double> exponential(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

// `Count` vectors of `Lanes` channels each, few enough to stay in registers.
template <int Lanes, int Count>
struct ChannelBlock {
  static constexpr int lanes = Lanes, count = Count;
};

// Covers any number of channels with calls of body(first channel, ChannelBlock), widest blocks first.
template <class T, int Count, class Body>
void sweep_channels(int channels, const Body& body, int c = 0) {
  for (; c + Count * kLanes<T> <= channels; c += Count * kLanes<T>) body(c, ChannelBlock<kLanes<T>, Count>{});
  if constexpr (Count > 1) {
    sweep_channels<T, divide_up(Count, 4)>(channels, body, c);
  } else {
    for (; c < channels; ++c) body(c, ChannelBlock<1, 1>{});
  }
}

}  // namespace detlight
