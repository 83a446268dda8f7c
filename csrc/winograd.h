// The linear maps of Winograd's 3x3 convolution (Lavin and Gray, 2016), on the CPU. They work in float32.
//
// A map is cut into square tiles, whose side is 4 or 6. `spread` turns a square patch at each listed tile into
// (tile + 2)^2 values a channel, and `collect` is its transpose. A patch's side says which map is meant: tile + 2 for
// inputs, the tile's own for outputs and 3 for filters.
#pragma once

#include "maps.h"

namespace detlight::winograd {

constexpr int kFilter = 3;

constexpr int points(int tile) { return tile + kFilter - 1; }

// Of tiles.
struct Grid {
  int64_t rows, columns, count;

  Grid(const Maps& maps, int tile)
      : rows(divide_up(maps.height, tile)), columns(divide_up(maps.width, tile)), count(maps.images * rows * columns) {}
};

struct Patches {
  Maps maps;
  int tile, side;
  const int64_t* tiles;  // [count], without repeats
  int64_t count;
  Values planes;  // [(tile + 2)^2, count, channels]
};

void spread(const Patches& patches);

// Patches of inputs overlap, so their epilogue must add the maps themselves.
void collect(const Patches& patches, const Epilogue& epilogue);

// Marks the tiles that hold anything but zeros.
void find_nonzero_tiles(const Maps& maps, int tile, bool* nonzero);

}  // namespace detlight::winograd
