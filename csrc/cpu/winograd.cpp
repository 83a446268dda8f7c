#include "cpu/fma.h"  // first

#include "winograd.h"

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/simd.h"

namespace detlight::winograd {
namespace {

// Interpolating at 0, +-a, +-b and infinity; these round less than the customary 1 and 2.
constexpr double a = 0.625, b = 1.5, aa = a * a, bb = b * b;
constexpr double n0 = 1 / (aa * bb), na = 1 / (2 * aa * (aa - bb)), nb = 1 / (2 * bb * (bb - aa));

template <int Side>
struct Matrix;

// clang-format off
template <> struct Matrix<6> { static constexpr double at[6][6] = {
    {aa * bb, 0,       -aa - bb, 0,        1, 0},
    {0,       -a * bb, -bb,      a,        1, 0},
    {0,       a * bb,  -bb,      -a,       1, 0},
    {0,       -b * aa, -aa,      b,        1, 0},
    {0,       b * aa,  -aa,      -b,       1, 0},
    {0,       aa * bb, 0,        -aa - bb, 0, 1}}; };
template <> struct Matrix<4> { static constexpr double at[6][4] = {
    {1, 0, 0, 0}, {1, a, aa, a * aa}, {1, -a, aa, -a * aa}, {1, b, bb, b * bb}, {1, -b, bb, -b * bb}, {0, 0, 0, 1}}; };
template <> struct Matrix<3> { static constexpr double at[6][3] = {
    {n0, 0, 0}, {na, na * a, na * aa}, {na, -na * a, na * aa}, {nb, nb * b, nb * bb}, {nb, -nb * b, nb * bb}, {0, 0, 1}}; };
// clang-format on

constexpr int kTilesPerTask = 8;

// Multiplies a short vector of cells by the matrix or its transpose, channel by channel. `source(i)` and `target(o)`
// locate the cells. With `Add`, `addend(o)` locates a cell to add to the result.
template <int Side, bool Transposed, bool Add, class Source, class Target, class Addend>
void multiply(int channels, const Source& source, const Target& target, const Addend& addend) {
  constexpr int kInputs = Transposed ? kPoints : Side, kOutputs = Transposed ? Side : kPoints;
  std::array<const float*, kInputs> from;
  std::array<const float*, kOutputs> extra;
  std::array<float*, kOutputs> to;
  for (int i = 0; i < kInputs; ++i) from[i] = source(i);
  for (int o = 0; o < kOutputs; ++o) to[o] = target(o), extra[o] = addend(o);
  sweep_channels<float, 1>(channels, [&](int c, auto block) {
    using V = Vec<float, block.lanes>;
    V values[kInputs];
#pragma GCC unroll 6
    for (int i = 0; i < kInputs; ++i) values[i] = load<V>(from[i] + c);
#pragma GCC unroll 6
    for (int o = 0; o < kOutputs; ++o) {
      V sum = -V{};  // adding to minus zero is free
#pragma GCC unroll 6
      for (int i = 0; i < kInputs; ++i) {
        const float factor = Transposed ? Matrix<Side>::at[i][o] : Matrix<Side>::at[o][i];
        if (factor != 0) sum += factor * values[i];
      }
      store(to[o] + c, Add ? sum + load<V>(extra[o] + c) : sum);
    }
  });
}

// One thread's view of a patch, with room for the half-transformed values.
template <int Side>
class Patch {
 public:
  explicit Patch(const Patches& patches)
      : patches_(patches), maps_(patches.maps), pitch_(maps_.channels + 16), room_((kPoints * Side + 1) * pitch_) {}

  void move_to(int64_t number) {
    const int64_t tile = patches_.tiles[number], row = tile / tile_columns(maps_), margin = Side > kTile;
    number_ = number, image_ = row / tile_rows(maps_);
    top_ = row % tile_rows(maps_) * kTile - margin, left_ = tile % tile_columns(maps_) * kTile - margin;
  }

  // Tiles of one colour, 0 to 3, are never neighbours.
  int colour() const { return ((top_ + 1) / kTile % 2) * 2 + (left_ + 1) / kTile % 2; }

  void spread() {
    for (int x = 0; x < Side; ++x) plain<false>([&](int y) { return cell(y, x); }, [&](int i) { return half(i, x); });
    for (int i = 0; i < kPoints; ++i)
      plain<false>([&](int x) { return half(i, x); }, [&](int j) { return plane(i, j); });
  }

  void collect(const float* bias) {
    for (int i = 0; i < kPoints; ++i)
      plain<true>([&](int j) { return plane(i, j); }, [&](int x) { return half(i, x); });
    for (int x = 0; x < Side; ++x) {
      const auto source = [&](int i) { return half(i, x); };
      const auto target = [&](int y) { return cell(y, x); };
      const auto addend = [&](int y) { return Side > kTile ? cell(y, x) : bias; };
      Side > kTile || bias ? multiply<Side, true, true>(maps_.channels, source, target, addend)
                           : plain<true>(source, target);
    }
  }

 private:
  template <bool Transposed, class Source, class Target>
  void plain(const Source& source, const Target& target) {
    multiply<Side, Transposed, false>(maps_.channels, source, target, target);
  }

  // Outside the map, it is a spare cell: zeros when spreading, and a bin when collecting.
  float* cell(int y, int x) {
    const int64_t row = top_ + y, column = left_ + x;
    if (row < 0 || row >= maps_.height || column < 0 || column >= maps_.width) return half(kPoints, 0);
    return maps_.data + ((image_ * maps_.height + row) * maps_.width + column) * maps_.channels;
  }
  float* half(int i, int x) { return room_.data() + (i * Side + x) * pitch_; }
  float* plane(int i, int j) {
    return patches_.planes + ((i * kPoints + j) * patches_.count + number_) * maps_.channels;
  }

  const Patches& patches_;
  const Maps& maps_;
  const int64_t pitch_;  // not a power of two, which would crowd a few cache sets
  std::vector<float> room_;
  int64_t number_ = 0, image_ = 0, top_ = 0, left_ = 0;
};

template <int Side, class Body>
void for_each_patch_of(const Patches& patches, const Body& body) {
  const int64_t share = std::max<int64_t>(kTilesPerTask, divide_up(patches.count, 4 * thread_count()));
  parallel_for(divide_up(patches.count, share), [&](int64_t task) {
    Patch<Side> patch(patches);
    for (int64_t number = task * share; number < std::min(patches.count, (task + 1) * share); ++number) {
      patch.move_to(number);
      body(patch);
    }
  });
}

template <class Body>
void for_each_patch(const Patches& patches, const Body& body) {
  if (patches.side == 6) for_each_patch_of<6>(patches, body);
  if (patches.side == 4) for_each_patch_of<4>(patches, body);
  if (patches.side == 3) for_each_patch_of<3>(patches, body);
}

}  // namespace

void spread(const Patches& patches) {
  for_each_patch(patches, [](auto& patch) { patch.spread(); });
}

void collect(const Patches& patches, const float* bias) {
  if (patches.side <= kTile) return for_each_patch(patches, [&](auto& patch) { patch.collect(bias); });
  // One colour at a time: no atomics, and sums that do not depend on the thread count.
  for (int colour = 0; colour < 4; ++colour) {
    for_each_patch(patches, [&](auto& patch) {
      if (patch.colour() == colour) patch.collect(nullptr);
    });
  }
}

void find_nonzero_tiles(const Maps& maps, bool* nonzero) {
  parallel_for(maps.images * tile_rows(maps), [&](int64_t row) {
    const int64_t image = row / tile_rows(maps), top = row % tile_rows(maps) * kTile;
    for (int64_t column = 0; column < tile_columns(maps); ++column) {
      const int64_t left = column * kTile, length = (std::min(maps.width, left + kTile) - left) * maps.channels;
      uint32_t bits = 0;
      for (int64_t y = top; !bits && y < std::min(maps.height, top + kTile); ++y) {
        const float* cells = maps.data + ((image * maps.height + y) * maps.width + left) * maps.channels;
        for (int64_t i = 0; i < length; ++i) bits |= load<uint32_t>(cells + i) << 1;  // without the sign
      }
      nonzero[row * tile_columns(maps) + column] = bits;
    }
  });
}

}  // namespace detlight::winograd
