// Winograd's transforms. They have no CUDA twin: cuDNN chooses among such algorithms itself.
#ifndef DETLIGHT_CUDA

#include "winograd.h"

#include "bindings/support.h"

namespace detlight::winograd {
namespace {

Maps view(const Tensor& maps) {
  STD_TORCH_CHECK(maps.dim() == 4 && maps.is_contiguous() && maps.scalar_type() == ScalarType::Float,
                  "expected dense float32");
  return {const_cast<float*>(input<float>(maps)), maps.size(0), maps.size(1), maps.size(2), maps.size(3)};
}

Patches view(const Tensor& maps, int64_t side, const Tensor& tiles, const Tensor& planes) {
  STD_TORCH_CHECK(tiles.is_contiguous() && tiles.scalar_type() == ScalarType::Long, "expected dense int64 tiles");
  const Patches patches{view(maps), int(side), input<int64_t>(tiles), tiles.numel(),
                        const_cast<float*>(input<float>(planes))};
  STD_TORCH_CHECK(planes.is_contiguous() && planes.scalar_type() == ScalarType::Float &&
                      planes.numel() == kPoints * kPoints * patches.count * patches.maps.channels,
                  "the planes do not fit the tiles");
  for (int64_t i = 0; i < patches.count; ++i) {
    STD_TORCH_CHECK(patches.tiles[i] >= 0 && patches.tiles[i] < patches.maps.tile_count(), "no such tile");
  }
  return patches;
}

Tensor spread_op(Tensor maps, int64_t side, Tensor tiles) {
  const Tensor planes = allocate(maps, {kPoints * kPoints, tiles.numel(), view(maps).channels}, ScalarType::Float);
  spread(view(maps, side, tiles, planes));
  return planes;
}

void collect_op(Tensor maps, int64_t side, Tensor tiles, Tensor planes, std::optional<Tensor> bias) {
  if (bias) bias = dense(*bias);
  STD_TORCH_CHECK(!bias || (bias->numel() == view(maps).channels && bias->scalar_type() == ScalarType::Float),
                  "wrong bias");
  collect(view(maps, side, tiles, planes), input<float>(bias));
}

Tensor nonzero_tiles_op(Tensor maps) {
  const Tensor nonzero = allocate(maps, {view(maps).tile_count()}, ScalarType::Bool);
  find_nonzero_tiles(view(maps), output<bool>(nonzero));
  return nonzero;
}

}  // namespace

DETLIGHT_REGISTER(library) {
  library.impl("winograd_spread", TORCH_BOX(&spread_op));
  library.impl("winograd_collect", TORCH_BOX(&collect_op));
  library.impl("winograd_nonzero_tiles", TORCH_BOX(&nonzero_tiles_op));
}

}  // namespace detlight::winograd

#endif
