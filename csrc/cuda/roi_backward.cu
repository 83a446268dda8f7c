// The backward pass gathers instead of scattering: a block owns a tile of one gradient map, finds those of that
// map's RoIs that touch it, and sums their bins in registers. So it needs no atomics, no zeroing and no float32 copy of
// a half-precision map, and it is always deterministic.
#include "cuda/device.cuh"
#include "roi.h"

namespace detlight {
namespace {

// A warp has one row of the tile, and each of its lanes one pack of channels in all of that row's cells.
constexpr int kTileRows = 8, kTileColumns = 4;
constexpr int kThreads = kTileRows * kWarp;
constexpr int kBinsPerPass = kWarp / kTileColumns;

struct Tile {
  int level, image, top, left;
};

template <class F>
HOST_DEVICE int64_t tiles_per_image(const Level<F>& map) {
  return divide_up(map.height, kTileRows) * divide_up(map.width, kTileColumns);
}

// Coarse levels come first, because their tiles lie under the most RoIs and take longest.
template <class F, class Method>
__device__ Tile own_tile(const RoiTask<F, Method>& task) {
  uint32_t index = blockIdx.x;
  int level = task.level_count - 1;
  for (; index >= task.images * tiles_per_image(task.maps[level]); --level)
    index -= task.images * tiles_per_image(task.maps[level]);
  const uint32_t tiles = tiles_per_image(task.maps[level]), across = divide_up(task.maps[level].width, kTileColumns);
  return {level, int(index / tiles), int(index % tiles / across * kTileRows), int(index % across * kTileColumns)};
}

template <class F, class Method>
__device__ bool touches(const RoiTask<F, Method>& task, int64_t k, const Tile& tile) {
  const auto region = task.region(k);
  return task.y_axis(region).footprint(task.rows).meets(tile.top, kTileRows) &&
         task.x_axis(region).footprint(task.columns).meets(tile.left, kTileColumns);
}

// Adds the bin at `offset` to a row of cells, the first of which is number `first_cell` in its map.
template <class F, class Method, class T, int Width>
__device__ __forceinline__ void add_bin(const RoiTask<F, Method>& task, int64_t offset, int first_cell, T y_weight,
                                        const T (&x_weights)[kTileColumns], T (&sums)[kTileColumns][Width]) {
  const auto gradient = load<Width>(task.pooled + offset);
  [[maybe_unused]] Pack<int32_t, Width> argmax;
  if constexpr (std::is_same_v<Method, Pool>) argmax = load<Width>(task.method.argmax + offset);
#pragma unroll
  for (int x = 0; x < kTileColumns; ++x) {
    if (x_weights[x] == 0) continue;
#pragma unroll
    for (int c = 0; c < Width; ++c) {
      if constexpr (std::is_same_v<Method, Pool>) {
        if (argmax[c] == first_cell + x) sums[x][c] += gradient[c];
      } else {
        sums[x][c] = std::fma(y_weight * x_weights[x], gradient[c], sums[x][c]);
      }
    }
  }
}

// Each lane works out one weight, and votes tell the warp which bins have any.
template <class F, class Method, class T, int Width>
__device__ __forceinline__ void add_region(const RoiTask<F, Method>& task, int64_t k, int y, int left, int channel,
                                           T (&sums)[kTileColumns][Width]) {
  const auto region = task.region(k);
  const auto y_axis = task.y_axis(region), x_axis = task.x_axis(region);
  const int lane = lane_index();
  for (int first_row = 0; first_row < task.rows; first_row += kWarp) {
    const T own_y_weight = first_row + lane < task.rows ? y_axis.weight(first_row + lane, y) : T(0);
    const uint32_t rows = __ballot_sync(kWholeWarp, own_y_weight != 0);
    for (int first_column = 0; rows && first_column < task.columns; first_column += kBinsPerPass) {
      const int own_column = first_column + lane / kTileColumns;
      const T own_x_weight = own_column < task.columns ? x_axis.weight(own_column, left + lane % kTileColumns) : T(0);
      for (uint32_t columns = __ballot_sync(kWholeWarp, own_x_weight != 0); columns;) {
        const int column = (__ffs(columns) - 1) / kTileColumns;
        columns &= ~(((1u << kTileColumns) - 1) << column * kTileColumns);
        T x_weights[kTileColumns];
#pragma unroll
        for (int x = 0; x < kTileColumns; ++x)
          x_weights[x] = __shfl_sync(kWholeWarp, own_x_weight, column * kTileColumns + x);
        for (uint32_t remaining = rows; remaining;) {
          const int row = pop_bit(remaining);
          const T y_weight = __shfl_sync(kWholeWarp, own_y_weight, row);
          const int64_t offset = task.bin_offset(k, first_row + row, first_column + column) + channel;
          if (channel < task.channels) add_bin(task, offset, y * x_axis.size + left, y_weight, x_weights, sums);
        }
      }
    }
  }
}

template <class F, class Method, int Width>
__global__ void __launch_bounds__(kThreads, 2) gather_gradients(const __grid_constant__ RoiTask<F, Method> task) {
  __shared__ uint32_t touching[kTileRows];
  const Tile tile = own_tile(task);
  const int y = tile.top + warp_index(), channel = (blockIdx.y * kWarp + lane_index()) * Width;
  const bool inside = y < task.maps[tile.level].height;
  Sum<F> sums[kTileColumns][Width] = {};
  const int32_t* starts = task.map_starts + task.map_number(tile.level, tile.image);
  for (int first = starts[0], end = starts[1]; first < end; first += kThreads) {
    const bool hit = first + int(threadIdx.x) < end && touches(task, task.order[first + threadIdx.x], tile);
    if (!__syncthreads_or(hit)) continue;
    const uint32_t hits = __ballot_sync(kWholeWarp, hit);
    if (lane_index() == 0) touching[warp_index()] = hits;
    __syncthreads();
#pragma unroll 1
    for (int word = 0; inside && word < kTileRows; ++word) {
      for (uint32_t bits = touching[word]; bits;)
        add_region(task, task.order[first + word * kWarp + pop_bit(bits)], y, tile.left, channel, sums);
    }
  }
  if (!inside || channel >= task.channels) return;
#pragma unroll
  for (int x = 0; x < kTileColumns; ++x) {
    if (tile.left + x < task.maps[tile.level].width)
      store(task.cell(tile.level, tile.image, y, tile.left + x) + channel, sums[x]);
  }
}

template <class F, class Method>
__global__ void find_maps(const __grid_constant__ RoiTask<F, Method> task, int32_t* numbers) {
  const int64_t k = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (k >= task.count) return;
  const auto region = task.region(k);
  numbers[k] = region.kind == Row::kUsable ? task.map_number(region.level, region.image) : task.map_count();
}

// A binary search for each map.
__global__ void find_starts(const int32_t* sorted_maps, int count, int map_count, int32_t* starts) {
  const int map = blockIdx.x * kThreads + threadIdx.x;
  if (map > map_count) return;
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    sorted_maps[middle] < map ? low = middle + 1 : high = middle;
  }
  starts[map] = low;
}

}  // namespace

template <class F, class Method>
void number_maps(const RoiTask<F, Method>& task, int32_t* numbers) {
  launch(find_maps<F, Method>, divide_up(task.count, kThreads), 1, kThreads, task, numbers);
}

template <class F, class Method>
void run_backward(const RoiTask<F, Method>& task) {
  launch(find_starts, divide_up(task.map_count() + 1, kThreads), 1, kThreads, task.sorted_maps, int(task.count),
         task.map_count(), task.map_starts);
  int64_t tiles = 0;
  for (int level = 0; level < task.level_count; ++level) tiles += task.images * tiles_per_image(task.maps[level]);
  with_pack_width<F>(task.channels, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    launch(gather_gradients<F, Method, kWidth>, tiles, divide_up(task.channels, kWarp * kWidth), kThreads, task);
  });
}

#define INSTANTIATE(F, Method)                                    \
  template void number_maps(const RoiTask<F, Method>&, int32_t*); \
  template void run_backward(const RoiTask<F, Method>&)

INSTANTIATE(Half, Align);
INSTANTIATE(BFloat16, Align);
INSTANTIATE(float, Align);
INSTANTIATE(double, Align);
INSTANTIATE(Half, Pool);
INSTANTIATE(BFloat16, Pool);
INSTANTIATE(float, Pool);
INSTANTIATE(double, Pool);

}  // namespace detlight
