// The linear maps of Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), on the CPU. They work in float32.
//
// A map is cut into 4x4 tiles. `Spread` turns a square patch at each listed tile into 36 values a channel, and
// `Collect` is its transpose. A patch's side says which map is meant: 6 for inputs, 4 for outputs and 3 for filters.
#pragma once

#include "maps.h"

namespace detlight::winograd {

constexpr int kTile = 4, kPoints = 6;

inline int64_t tile_rows(const Maps& maps) { return divide_up(maps.height, kTile); }
inline int64_t tile_columns(const Maps& maps) { return divide_up(maps.width, kTile); }
inline int64_t tile_count(const Maps& maps) { return maps.images * tile_rows(maps) * tile_columns(maps); }

struct Patches {
  Maps maps;
  int side;
  const int64_t* tiles;  // [count], without repeats
  int64_t count;
  Values planes;  // [36, count, channels]
};

void spread(const Patches& patches);

// Patches of side 6 overlap, so their epilogue must add the maps themselves.
void collect(const Patches& patches, const Epilogue& epilogue);

// Marks the tiles that hold anything but zeros.
void find_nonzero_tiles(const Maps& maps, bool* nonzero);

}  // namespace detlight::winograd
