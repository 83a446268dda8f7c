#include "cpu/fma.h"  // first

#include "winograd.h"

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/storage.h"

namespace detlight::winograd {
namespace {

// Toom and Cook's matrix for patches of this side. It interpolates at 0, at pairs of opposite points and at infinity.
template <int Tile, int Side>
struct Matrix {
  static constexpr int kPoints = points(Tile), kFinite = kPoints - 1;
  double at[kPoints][Side] = {};

  // These round least. For tiles of 4, the customary 1 and 2 would double the error.
  static constexpr double point(int i) {
    constexpr double kOfFour[] = {0, 0.625, 1.5}, kOfSix[] = {0, 0.5, 1, 2};
    return (Tile == 4 ? kOfFour : kOfSix)[(i + 1) / 2] * (i % 2 ? 1 : -1);
  }

  constexpr Matrix() {
    for (int i = 0; i < kPoints; ++i) {
      double* row = at[i];
      row[Side < kPoints && i == kFinite ? Side - 1 : 0] = 1;
      if constexpr (Side == kPoints) {  // the polynomial whose roots are the other points
        for (int root = 0; root < kFinite; ++root) {
          for (int j = Side - 1; root != i && j >= 0; --j) row[j] = (j ? row[j - 1] : 0) - point(root) * row[j];
        }
      } else if (i < kFinite) {  // the point's powers; a filter's are divided by that polynomial's value there
        for (int root = 0; Side == kFilter && root < kFinite; ++root) row[0] /= root == i ? 1 : point(i) - point(root);
        for (int j = 1; j < Side; ++j) row[j] = row[j - 1] * point(i);
      }
    }
  }
};

constexpr int kTilesPerTask = 8;

// Multiplies a short vector of cells by the matrix or its transpose, channel by channel. `source(i)` locates a cell,
// and `put(o, channel, values)` takes the results.
template <int Tile, int Side, bool Transposed, class Source, class Put>
void multiply(int channels, const Source& source, const Put put) {
  static constexpr Matrix<Tile, Side> kMatrix;
  constexpr int kInputs = Transposed ? points(Tile) : Side, kOutputs = Transposed ? Side : points(Tile);
  std::array<decltype(source(0)), kInputs> from;
  for (int i = 0; i < kInputs; ++i) from[i] = source(i);
  sweep_channels<float, 1>(channels, [&](int c, auto block) {
    using V = Vec<float, block.lanes>;
    V values[kInputs];
#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) values[i] = read<block.lanes>(from[i] + c);
#pragma GCC unroll 8
    for (int o = 0; o < kOutputs; ++o) {
      V sum = -V{};  // adding to minus zero is free
#pragma GCC unroll 8
      for (int i = 0; i < kInputs; ++i) {
        const float factor = Transposed ? kMatrix.at[i][o] : kMatrix.at[o][i];
        if (factor != 0) sum += factor * values[i];
      }
      put(o, c, sum);
    }
  });
}

template <class Stored>
auto into(Stored* first, int64_t stride) {
  return [=](int o, int channel, auto values) { write(first + o * stride + channel, values); };
}

// One thread's view of a patch, with room for the half-transformed values.
template <int Tile, int Side, class Stored>
class Patch {
  static constexpr int kPoints = points(Tile);

 public:
  Patch(const Patches& patches, Stored* cells)
      : patches_(patches),
        maps_(patches.maps),
        grid_(maps_, Tile),
        cells_(cells),
        pitch_(maps_.channels + 16),
        room_(kPoints * Side * pitch_ + 16),
        zeros_(maps_.channels) {}

  void move_to(int64_t number) {
    const int64_t tile = patches_.tiles[number], row = tile / grid_.columns, margin = Side > Tile;
    number_ = number, image_ = row / grid_.rows;
    top_ = row % grid_.rows * Tile - margin, left_ = tile % grid_.columns * Tile - margin;
  }

  // Tiles of one colour, 0 to 3, are never neighbours.
  int colour() const { return ((top_ + 1) / Tile % 2) * 2 + (left_ + 1) / Tile % 2; }

  void spread() {
    for (int x = 0; x < Side; ++x) {
      const auto cell = [&](int y) { return offset(y, x) < 0 ? zeros_.data() : cells_ + offset(y, x); };
      multiply<Tile, Side, false>(maps_.channels, cell, into(half(0, x), Side * pitch_));
    }
    for (int i = 0; i < kPoints; ++i) {
      const auto row = [&](int x) { return half(i, x); };
      patches_.planes.visit([&](auto* planes) {
        multiply<Tile, Side, false>(maps_.channels, row, into(planes + plane(i, 0), plane_size()));
      });
    }
  }

  void collect(const Epilogue epilogue) {
    for (int i = 0; i < kPoints; ++i) {
      patches_.planes.visit([&](const auto* planes) {
        const auto row = [&](int j) { return planes + plane(i, j); };
        multiply<Tile, Side, true>(maps_.channels, row, into(half(i, 0), pitch_));
      });
    }
    for (int x = 0; x < Side; ++x) {
      std::array<int64_t, Side> offsets;
      for (int y = 0; y < Side; ++y) offsets[y] = offset(y, x);
      const auto put = [=, cells = cells_](int y, int channel, auto values) {
        if (offsets[y] >= 0) finish(epilogue, values, channel, cells, offsets[y] + channel);
      };
      multiply<Tile, Side, true>(maps_.channels, [&](int i) { return half(i, x); }, put);
    }
  }

 private:
  // -1 outside the map.
  int64_t offset(int y, int x) const {
    const int64_t row = top_ + y, column = left_ + x;
    if (row < 0 || row >= maps_.height || column < 0 || column >= maps_.width) return -1;
    return ((image_ * maps_.height + row) * maps_.width + column) * maps_.channels;
  }
  float* half(int i, int x) {
    return room_.data() + -reinterpret_cast<uintptr_t>(room_.data()) % 64 / sizeof(float) + (i * Side + x) * pitch_;
  }
  int64_t plane_size() const { return patches_.count * maps_.channels; }
  int64_t plane(int i, int j) const { return (i * kPoints + j) * plane_size() + number_ * maps_.channels; }

  const Patches& patches_;
  const Maps& maps_;
  const Grid grid_;
  Stored* const cells_;
  const int64_t pitch_;      // not a power of two, which would crowd a few cache sets
  std::vector<float> room_;  // used from its first whole cache line on
  std::vector<Stored> zeros_;
  int64_t number_ = 0, image_ = 0, top_ = 0, left_ = 0;
};

template <int Tile, int Side, class Body>
void for_each_patch_of(const Patches& patches, const Body& body) {
  const int64_t share = std::max<int64_t>(kTilesPerTask, divide_up(patches.count, 4 * thread_count()));
  parallel_for(divide_up(patches.count, share), [&](int64_t task) {
    patches.maps.values.visit([&](auto* cells) {
      Patch<Tile, Side, std::remove_pointer_t<decltype(cells)>> patch(patches, cells);
      for (int64_t number = task * share; number < std::min(patches.count, (task + 1) * share); ++number) {
        patch.move_to(number);
        body(patch);
      }
    });
  });
}

template <int Tile = 4, class Body>
void for_each_patch(const Patches& patches, const Body& body) {
  if (patches.tile != Tile) return for_each_patch<6>(patches, body);
  if (patches.side == points(Tile)) for_each_patch_of<Tile, points(Tile)>(patches, body);
  if (patches.side == Tile) for_each_patch_of<Tile, Tile>(patches, body);
  if (patches.side == kFilter) for_each_patch_of<Tile, kFilter>(patches, body);
}

}  // namespace

void spread(const Patches& patches) {
  for_each_patch(patches, [](auto& patch) { patch.spread(); });
}

void collect(const Patches& patches, const Epilogue& epilogue) {
  if (patches.side <= patches.tile) return for_each_patch(patches, [&](auto& patch) { patch.collect(epilogue); });
  // One colour at a time: no atomics, and sums that do not depend on the thread count.
  for (int colour = 0; colour < 4; ++colour) {
    for_each_patch(patches, [&](auto& patch) {
      if (patch.colour() == colour) patch.collect(epilogue);
    });
  }
}

void find_nonzero_tiles(const Maps& maps, int tile, bool* nonzero) {
  const Grid grid(maps, tile);
  parallel_for(maps.images * grid.rows, [&](int64_t row) {
    const int64_t image = row / grid.rows, top = row % grid.rows * tile;
    for (int64_t column = 0; column < grid.columns; ++column) {
      const int64_t left = column * tile, length = (std::min(maps.width, left + tile) - left) * maps.channels;
      uint32_t bits = 0;
      for (int64_t y = top; !bits && y < std::min(maps.height, top + tile); ++y) {
        maps.values.visit([&](const auto* cells) {
          using Word = std::conditional_t<sizeof *cells == 2, uint16_t, uint32_t>;
          cells += ((image * maps.height + y) * maps.width + left) * maps.channels;
          Word any = 0;
          for (int64_t i = 0; i < length; ++i) any |= load<Word>(cells + i);
          bits |= Word(any << 1);  // without the sign
        });
      }
      nonzero[row * grid.columns + column] = bits;
    }
  });
}

}  // namespace detlight::winograd
