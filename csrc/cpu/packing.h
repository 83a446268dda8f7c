// Copies a block of a matrix into the order in which the product reads it (Goto and van de Geijn, 2008).
//
// The copy consists of 32-bit words. A word is one float32, or a pair of bf16 values that are neighbours in depth.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/prefetcher.h"
#include "cpu/storage.h"
#include "matmul.h"

namespace detlight {

constexpr int kWide = kLanes<float>;
constexpr int kStrip = 2 * kWide;  // columns that lie side by side in any layout
using Words = Vec<uint32_t>;

// `length` values from `start` on, in each of `lines` lines from `first` on.
struct Block {
  const Matrices& of;
  int64_t matrix, first, start;
  int lines, length;

  static Block at(const Matrices& of, int64_t matrix, int64_t top, int64_t left, int rows, int columns) {
    return of.by_columns ? Block{of, matrix, left, top, columns, rows} : Block{of, matrix, top, left, rows, columns};
  }

  // Which tap, and which of its channels, each line has at `position`.
  std::pair<int64_t, int64_t> locate(int position) const {
    if (!of.windows) return {0, start + position};
    return {(start + position) / of.channels, (start + position) % of.channels};
  }

  // The offset of a line's tap in the matrices, or -1 for zeros.
  int64_t offset(int line, int64_t tap) const {
    if (line >= lines) return -1;
    const int64_t number = of.windows ? of.windows[(first + line) * of.taps + tap] : first + line;
    return number < 0 ? -1 : matrix * of.batch_stride + number * of.line_stride;
  }

  void prefetch(Prefetcher& prefetcher) const {
    const char* data = static_cast<const char*>(of.values.data);
    const int size = of.values.size();
    for (int position = 0, count; position < length; position += count) {
      const auto [tap, channel] = locate(position);
      count = of.windows ? std::min<int64_t>(length - position, of.channels - channel) : length;
      for (int line = 0; line < lines; ++line) {
        if (const int64_t at = offset(line, tap); at >= 0) prefetcher.add(data + (at + channel) * size, count * size);
      }
    }
  }
};

// Lanes `First`, `First` + 1... of `a` and of `b` in turn.
template <int First, size_t... Lane>
Words interleave(Words a, Words b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Lane % 2 * kWide + First + Lane / 2)...);
#else
  return __builtin_shuffle(a, b, Words{uint32_t(Lane % 2 * kWide + First + Lane / 2)...});
#endif
}

[[gnu::always_inline]] inline void transpose(Words (&square)[kWide]) {
#pragma GCC unroll 4
  for (int done = 1; done < kWide; done *= 2) {
    Words next[kWide];
#pragma GCC unroll 8
    for (int i = 0; i < kWide / 2; ++i) {
      next[2 * i] = interleave<0>(square[i], square[i + kWide / 2], std::make_index_sequence<kWide>{});
      next[2 * i + 1] = interleave<kWide / 2>(square[i], square[i + kWide / 2], std::make_index_sequence<kWide>{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < kWide; ++i) square[i] = next[i];
  }
}

// The instructions for pairs are written as assembly, so that one AVX-512 library serves processors without them.
#ifdef __AVX512F__
constexpr bool kKnowsPairs = true;
inline bool multiplies_pairs() { return __builtin_cpu_supports("avx512bf16"); }
#else
constexpr bool kKnowsPairs = false;
inline bool multiplies_pairs() { return false; }
#endif

// Pairs of neighbours in one line.
template <class Stored>
Words pairs_along(const Stored* line, int count) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    return load_first<Words>(line, count * sizeof(Stored));
  } else {
    const Vec<float> low = read<kWide>(line, count), high = read<kWide>(line + kWide, std::max(0, count - kWide));
    Words pairs;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(pairs) : "v"(high), "v"(low));
    return pairs;
  }
}

// Pairs of one value from each line.
template <class Stored>
Words pairs_across(const Stored* first, const Stored* second, int count) {
  const Vec<float> low = read<kWide>(first, count), high = read<kWide>(second, count);
  if constexpr (std::is_same_v<Stored, BFloat16>) return Words(low) >> 16 | Words(high);
  return rounded_bits(low) >> 16 | (rounded_bits(high) & 0xffff0000);
}

enum class Pairing { kNone, kAlong, kAcross };

template <int RowPitch, int StripPitch>
struct Packed {
  float* data;

  float* at(unsigned row, unsigned column) const {
    return data + row * RowPitch + column / kStrip * StripPitch + column % kStrip;
  }

  // Fills whole squares of kWide words, with zeros beyond the block. Pairs lie in a row if the block `IsLeft`.
  template <bool Paired, bool IsLeft>
  void fill(const Block& block) const {
    constexpr Pairing kByRows = !Paired ? Pairing::kNone : IsLeft ? Pairing::kAlong : Pairing::kAcross;
    constexpr Pairing kByColumns = !Paired ? Pairing::kNone : IsLeft ? Pairing::kAcross : Pairing::kAlong;
    block.of.values.visit([&](const auto* source) {
      block.of.by_columns ? copy<kByColumns, true>(block, source) : copy<kByRows, false>(block, source);
    });
  }

 private:
  template <Pairing Pairs, bool Transposes, class Stored>
  [[gnu::flatten]] void copy(const Block block, const Stored* source) const {
    constexpr int kDown = Pairs == Pairing::kAcross ? 2 : 1, kAcross = Pairs == Pairing::kAlong ? 2 : 1;
    static constexpr Stored kZeros[kAcross * kWide] = {};
    for (int y = 0; y * kDown < block.lines; y += kWide) {
      const Stored* lines[kDown * kWide] = {};
      for (int x = 0, known = -1; x * kAcross < block.length; x += kWide) {
        const auto [tap, channel] = block.locate(x * kAcross);
        for (int i = 0; tap != known && i < kDown * kWide; ++i) {
          const int64_t offset = block.offset(y * kDown + i, tap);
          lines[i] = offset < 0 ? nullptr : source + offset;
        }
        known = tap;
        const auto line = [&, channel = channel](int i) { return lines[i] ? lines[i] + channel : kZeros; };
        const auto copy_square = [&](int count) {
          Words square[kWide];
#pragma GCC unroll 16
          for (int i = 0; i < kWide; ++i) {
            if constexpr (Pairs == Pairing::kNone) square[i] = Words(read<kWide>(line(i), count));
            if constexpr (Pairs == Pairing::kAlong) square[i] = pairs_along(line(i), count);
            if constexpr (Pairs == Pairing::kAcross) square[i] = pairs_across(line(2 * i), line(2 * i + 1), count);
          }
          if (Transposes) transpose(square);
          float* target = Transposes ? at(x, y) : at(y, x);
#pragma GCC unroll 16
          for (int i = 0; i < kWide; ++i) store(target + i * RowPitch, square[i]);
        };
        const int count = block.length - x * kAcross;
        count >= kAcross* kWide ? copy_square(kAcross * kWide) : copy_square(count);
      }
    }
  }
};

}  // namespace detlight
