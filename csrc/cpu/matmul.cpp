// Blocks of both factors are copied into the order in which a tile of registers reads them (Goto and van de Geijn,
// 2008).

// The build forbids fused multiply-adds for the sake of exact IoUs; here they double the speed.
#ifdef __clang__
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

#include "matmul.h"

#include <algorithm>
#include <memory>

#include "cpu/simd.h"

namespace detlight {
namespace {

using V = Vec<float>;
constexpr int kTileRows = kVectorBytes == 64 ? 12 : 6, kTileColumns = 2 * kLanes<float>;
constexpr int kDepth = 256, kRows = 96, kColumns = 256;  // a block of each factor fits the second-level cache
constexpr int kPitch = kDepth + 16;                      // not a power of two, which would crowd a few cache sets

struct Room {
  alignas(64) float left[kRows * kPitch];
  alignas(64) float right[kDepth * kColumns];
};

// Into strips of `Width` lines, each strip [depth, Width]. Lines past `count` are zero.
template <int Width>
void pack_strips(const float* source, int64_t line_stride, int64_t depth_stride, int count, int depth, float* strips) {
  const int whole = count / Width * Width;
  if (whole < count) std::fill_n(strips + whole * depth, Width * depth, 0.f);
  int done = 0;
  if (line_stride == 1) {
    for (int k = 0; k < depth; ++k) {
      for (int line = 0; line < whole; line += Width) {
        std::memcpy(strips + line * depth + k * Width, source + k * depth_stride + line, Width * sizeof(float));
      }
    }
    done = whole;
  }
  for (int line = done; line < count; ++line) {
    float* target = strips + line / Width * Width * depth + line % Width;
    for (int k = 0; k < depth; ++k) target[k * Width] = source[line * line_stride + k * depth_stride];
  }
}

void pack_rows(const float* source, int64_t row_stride, int count, int depth, float* rows) {
  for (int row = 0; row < count; ++row) std::copy_n(source + row * row_stride, depth, rows + row * kPitch);
  std::fill(rows + count * kPitch, rows + divide_up(count, kTileRows) * kTileRows * kPitch, 0.f);
}

// result = addend + left @ right, for one whole tile.
template <int RowStep, int DepthStep>
void multiply_tile(const float* left, const float* right, int depth, const float* addend, int64_t addend_stride,
                   float* result, int64_t result_stride) {
  V sums[kTileRows][2] = {};
  for (int row = 0; row < kTileRows; ++row) {
    for (int column = 0; column < kTileColumns; column += 16) __builtin_prefetch(result + row * result_stride + column);
  }
  for (int k = 0; k < depth; ++k, left += DepthStep, right += kTileColumns) {
    const V first = load<V>(right), second = load<V>(right + kLanes<float>);
#pragma GCC unroll 12
    for (int row = 0; row < kTileRows; ++row) {
      sums[row][0] += left[row * RowStep] * first, sums[row][1] += left[row * RowStep] * second;
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kTileRows; ++row, addend += addend_stride, result += result_stride) {
    store(result, sums[row][0] + load<V>(addend));
    store(result + kLanes<float>, sums[row][1] + load<V>(addend + kLanes<float>));
  }
}

struct Block {
  int rows, columns, depth;
  const float* addend;
  int64_t addend_stride;
  float* result;
  int64_t result_stride;
};

template <int RowStep, int DepthStep>
void multiply_block(const Room& room, const Block& block) {
  for (int row = 0; row < block.rows; row += kTileRows) {
    const float* left = room.left + row * (RowStep == 1 ? block.depth : kPitch);
    for (int column = 0; column < block.columns; column += kTileColumns) {
      const float* right = room.right + column * block.depth;
      const float* addend = block.addend + row * block.addend_stride + column;
      float* result = block.result + row * block.result_stride + column;
      const int rows = std::min(kTileRows, block.rows - row), columns = std::min(kTileColumns, block.columns - column);
      if (rows == kTileRows && columns == kTileColumns) {
        multiply_tile<RowStep, DepthStep>(left, right, block.depth, addend, block.addend_stride, result,
                                          block.result_stride);
        continue;
      }
      float edge[kTileRows][kTileColumns] = {};
      for (int i = 0; i < rows; ++i) std::copy_n(addend + i * block.addend_stride, columns, edge[i]);
      multiply_tile<RowStep, DepthStep>(left, right, block.depth, edge[0], kTileColumns, edge[0], kTileColumns);
      for (int i = 0; i < rows; ++i) std::copy_n(edge[i], columns, result + i * block.result_stride);
    }
  }
}

// Rows `top` to `bottom` of one product, in up to kColumns columns from `column` on.
void multiply_panel(const Matmul& task, int64_t matrix, int64_t top, int64_t bottom, int64_t column) {
  static constexpr float kZeros[kColumns] = {};
  thread_local const auto room = std::make_unique<Room>();
  const Matrices &left = task.left, &right = task.right;
  const int columns = std::min<int64_t>(kColumns, task.columns - column);
  for (int64_t k = 0; k < std::max<int64_t>(task.depth, 1); k += kDepth) {
    const int depth = std::min<int64_t>(kDepth, task.depth - k);
    pack_strips<kTileColumns>(
        right.data + matrix * right.batch_stride + k * right.row_stride + column * right.column_stride,
        right.column_stride, right.row_stride, columns, depth, room->right);
    for (int64_t row = top; row < bottom; row += kRows) {
      const float* source = left.data + matrix * left.batch_stride + row * left.row_stride + k * left.column_stride;
      float* result = task.result + (matrix * task.rows + row) * task.columns + column;
      Block block{
          int(std::min<int64_t>(kRows, bottom - row)), columns, depth, result, task.columns, result, task.columns};
      if (k == 0 && !task.accumulate) block.addend = task.bias ? task.bias + column : kZeros, block.addend_stride = 0;
      if (left.column_stride == 1) {
        pack_rows(source, left.row_stride, block.rows, depth, room->left);
        multiply_block<kPitch, 1>(*room, block);
      } else {
        pack_strips<kTileRows>(source, left.row_stride, left.column_stride, block.rows, depth, room->left);
        multiply_block<1, kTileRows>(*room, block);
      }
    }
  }
}

}  // namespace

void run(const Matmul& task) {
  const int64_t across = divide_up(task.columns, kColumns), panels = task.batch * across;
  if (panels == 0 || task.rows == 0) return;
  // Tall panels repay the packing of the right factor, but every thread needs an equal share.
  int64_t down = divide_up(task.rows, 1056);
  while (down * panels < 8 * thread_count() && down * panels % thread_count()) ++down;
  const int64_t height = divide_up(divide_up(task.rows, down), kTileRows) * kTileRows;
  down = divide_up(task.rows, height);
  parallel_for(panels * down, [&](int64_t index) {
    const int64_t top = index / across % down * height;
    multiply_panel(task, index / across / down, top, std::min(task.rows, top + height), index % across * kColumns);
  });
}

}  // namespace detlight
