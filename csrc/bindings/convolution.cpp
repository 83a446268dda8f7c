// The kernels behind the CPU's convolutions. On a GPU, cuBLAS and cuDNN need no help.
#ifndef DETLIGHT_CUDA

#include <algorithm>

#include "bindings/support.h"
#include "depthwise.h"
#include "matmul.h"
#include "winograd.h"

namespace detlight {
namespace {

using Optional = std::optional<Tensor>;

// The values of a tensor that must be dense, and of this shape and type; null if there is none.
void* checked(const Optional& tensor, Shape shape, ScalarType type) {
  STD_TORCH_CHECK(
      !tensor || (tensor->scalar_type() == type && tensor->is_contiguous() && tensor->sizes().equals(shape)),
      "expected dense tensors that fit each other");
  return const_cast<void*>(input<void>(tensor));
}

void* like(const Optional& tensor, const Tensor& model) { return checked(tensor, model.sizes(), model.scalar_type()); }

float* floats(const Optional& tensor, Shape shape) {
  return static_cast<float*>(checked(tensor, shape, ScalarType::Float));
}

Values as_values(const Tensor& tensor) {
  const bool is_bf16 = tensor.scalar_type() == ScalarType::BFloat16;
  STD_TORCH_CHECK(is_bf16 || tensor.scalar_type() == ScalarType::Float, "expected float32 or bf16");
  return {const_cast<void*>(input<void>(tensor)), is_bf16};
}

Epilogue as_epilogue(const Tensor& result, const Optional& scale, const Optional& bias, const Optional& addend,
                     bool relu) {
  const int64_t channels = result.size(result.dim() - 1);
  return {floats(scale, {channels}), floats(bias, {channels}), like(addend, result), relu};
}

const int64_t* indices(const Tensor& tensor, int64_t low, int64_t end) {
  STD_TORCH_CHECK(tensor.is_contiguous() && tensor.scalar_type() == ScalarType::Long, "expected dense int64 indices");
  const int64_t* first = input<int64_t>(tensor);
  STD_TORCH_CHECK(std::all_of(first, first + tensor.numel(), [&](int64_t i) { return low <= i && i < end; }),
                  "an index is out of range");
  return first;
}

Maps as_maps(const Tensor& maps) {
  STD_TORCH_CHECK(maps.dim() == 4 && maps.is_contiguous(), "expected dense [images, height, width, channels]");
  return {as_values(maps), maps.size(0), maps.size(1), maps.size(2), maps.size(3)};
}

Matrices as_matrices(const Tensor& values, const Optional& windows, int64_t batch, int64_t rows, int64_t columns) {
  STD_TORCH_CHECK(values.dim() == 3, "expected a batch of matrices");
  const bool by_columns = values.stride(2) != 1 && values.size(2) > 1 && values.numel() > 0;
  STD_TORCH_CHECK(!by_columns || values.stride(1) == 1 || values.size(1) == 1, "expected dense rows or columns");
  const Matrices matrices{as_values(values),
                          by_columns,
                          values.stride(0),
                          values.stride(by_columns ? 2 : 1),
                          windows ? indices(*windows, -1, values.size(1)) : nullptr,
                          windows ? windows->size(1) : 1,
                          values.size(2)};
  STD_TORCH_CHECK(values.size(0) == batch && (windows ? windows->size(0) : values.size(1)) == rows &&
                      matrices.taps * matrices.channels == columns,
                  "expected matrices that fit each other");
  STD_TORCH_CHECK(!windows || (!by_columns && matrices.channels % kWindowChannels == 0),
                  "expected windows over dense rows, whose length is a multiple of ", kWindowChannels);
  return matrices;
}

int as_tile(int64_t tile) {
  STD_TORCH_CHECK(tile == 4 || tile == 6, "expected tiles of side 4 or 6");
  return tile;
}

int64_t plane_count(int64_t tile) { return winograd::points(as_tile(tile)) * winograd::points(tile); }

winograd::Patches as_patches(const Tensor& cells, int tile, int side, const Tensor& tiles, const Tensor& planes) {
  const Maps maps = as_maps(cells);
  checked(planes, {plane_count(tile), tiles.numel(), maps.channels}, planes.scalar_type());
  return {maps, tile, side, indices(tiles, 0, winograd::Grid(maps, tile).count), tiles.numel(), as_values(planes)};
}

Tensor allocate_op(Tensor like, std::vector<int64_t> shape, bool channels_last) {
  return allocate(like, shape, like.scalar_type(),
                  channels_last ? MemoryFormat::ChannelsLast : MemoryFormat::Contiguous);
}

void matmul_op(Tensor result, Tensor left, Tensor right, Optional scale, Optional bias, Optional addend, bool relu,
               Optional left_windows, Optional right_windows) {
  STD_TORCH_CHECK(result.dim() == 3 && result.is_contiguous(), "expected a dense batch of matrices");
  const int64_t batch = result.size(0), rows = result.size(1), columns = result.size(2);
  const int64_t depth = right_windows ? right_windows->size(0) : right.size(1);
  run(Matmul{batch, rows, columns, depth, as_matrices(left, left_windows, batch, rows, depth),
             as_matrices(right, right_windows, batch, depth, columns), as_values(result),
             as_epilogue(result, scale, bias, addend, relu)});
}

Tensor spread_op(Tensor maps, int64_t tile, int64_t side, Tensor tiles, ScalarType type) {
  const Tensor planes = allocate(maps, {plane_count(tile), tiles.numel(), as_maps(maps).channels}, type);
  spread(as_patches(maps, tile, side, tiles, planes));
  return planes;
}

void collect_op(Tensor maps, int64_t tile, int64_t side, Tensor tiles, Tensor planes, Optional scale, Optional bias,
                Optional addend, bool relu) {
  collect(as_patches(maps, tile, side, tiles, planes), as_epilogue(maps, scale, bias, addend, relu));
}

Tensor nonzero_tiles_op(Tensor maps, int64_t tile) {
  const Tensor nonzero = allocate(maps, {winograd::Grid(as_maps(maps), as_tile(tile)).count}, ScalarType::Bool);
  winograd::find_nonzero_tiles(as_maps(maps), tile, output<bool>(nonzero));
  return nonzero;
}

void depthwise_op(Tensor result, Tensor maps, Tensor filters, Optional scale, Optional bias, Optional addend,
                  bool relu) {
  const Maps input = as_maps(maps);
  depthwise::convolve(input, floats(filters, {depthwise::kSide, depthwise::kSide, input.channels}),
                      as_epilogue(maps, scale, bias, addend, relu), like(result, maps));
}

Tensor depthwise_shares_op(Tensor maps, Tensor gradient) {
  const Maps input = as_maps(maps);
  const Tensor shares = allocate(
      maps, {depthwise::band_count(input), depthwise::kSide, depthwise::kSide, input.channels}, ScalarType::Float);
  depthwise::correlate(input, like(gradient, maps), output<float>(shares));
  return shares;
}

}  // namespace

DETLIGHT_REGISTER(library) {
  library.impl("allocate", TORCH_BOX(&allocate_op));
  library.impl("matmul", TORCH_BOX(&matmul_op));
  library.impl("winograd_spread", TORCH_BOX(&spread_op));
  library.impl("winograd_collect", TORCH_BOX(&collect_op));
  library.impl("winograd_nonzero_tiles", TORCH_BOX(&nonzero_tiles_op));
  library.impl("depthwise", TORCH_BOX(&depthwise_op));
  library.impl("depthwise_shares", TORCH_BOX(&depthwise_shares_op));
}

}  // namespace detlight

#endif
