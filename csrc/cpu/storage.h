// Vectors of float32 from and to memory that holds float32 or bf16.
#pragma once

#include "cpu/simd.h"
#include "maps.h"

namespace detlight {

// The first `bytes` bytes, and zeros for the rest. It touches no memory beyond them.
template <class V>
V load_first(const void* source, int64_t bytes) {
  if (bytes >= int64_t(sizeof(V))) return load<V>(source);
#ifdef __AVX512BW__
  const __m512i wide = _mm512_maskz_loadu_epi8((uint64_t(1) << bytes) - 1, source);
  return load<V>(&wide);
#else
  V value{};
  std::memcpy(&value, source, bytes);
  return value;
#endif
}

template <class V>
void store_first(void* destination, V value, int64_t bytes) {
  if (bytes >= int64_t(sizeof(V))) return store(destination, value);
#ifdef __AVX512BW__
  __m512i wide{};
  store(&wide, value);
  _mm512_mask_storeu_epi8(destination, (uint64_t(1) << bytes) - 1, wide);
#else
  std::memcpy(destination, &value, bytes);
#endif
}

// The nearest bf16 in the upper half of each lane, ties to even. The lower half is left over.
template <class V>
auto rounded_bits(V values) {
  using Words = Vec<uint32_t, sizeof(V) / sizeof(float)>;
  const Words bits = Words(values);
  return values == values ? bits + 0x7fff + (bits >> 16 & 1) : Words{} + 0x7fc00000;
}

// Lanes from `count` on are zero.
template <int Lanes, class Stored>
auto read(const Stored* source, int64_t count = Lanes) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    const auto halves = load_first<Vec<uint16_t, Lanes>>(source, count * sizeof(Stored));
#ifdef __AVX512F__  // GCC would widen it in two halves
    if constexpr (Lanes == 16) return Vec<float>(Vec<uint32_t>(_mm512_maskz_cvtepu16_epi32(-1, __m256i(halves))) << 16);
#endif
    return Vec<float, Lanes>(__builtin_convertvector(halves, Vec<uint32_t, Lanes>) << 16);
  } else {
    return load_first<Vec<Stored, Lanes>>(source, count * sizeof(Stored));
  }
}

template <class Stored, class V, int Lanes = sizeof(V) / sizeof(Sum<Stored>)>
void write(Stored* destination, V values, int64_t count = Lanes) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    const auto halves = __builtin_convertvector(rounded_bits(values) >> 16, Vec<uint16_t, Lanes>);
    store_first(destination, halves, count * sizeof(Stored));
  } else {
    store_first(destination, values, count * sizeof(Stored));
  }
}

// Stores the sums of the channels from `channel` on, at `result + offset`.
template <class Stored, class V, int Lanes = sizeof(V) / sizeof(float)>
[[gnu::always_inline]] inline void finish(const Epilogue& epilogue, V sums, int64_t channel, Stored* result,
                                          int64_t offset, int64_t count = Lanes) {
  if (epilogue.scale) sums *= read<Lanes>(epilogue.scale + channel, count);
  if (epilogue.bias) sums += read<Lanes>(epilogue.bias + channel, count);
  if (epilogue.addend) sums += read<Lanes>(static_cast<const Stored*>(epilogue.addend) + offset, count);
  write(result + offset, epilogue.relu ? larger(sums, V{}) : sums, count);
}

}  // namespace detlight
