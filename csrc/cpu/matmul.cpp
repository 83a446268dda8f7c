#include "cpu/fma.h"  // first

#include "matmul.h"

#include <algorithm>
#include <memory>

#include "cpu/packing.h"

namespace detlight {
namespace {

using V = Vec<float>;
constexpr int kDepth = 256, kRows = 96, kColumns = 256;  // a block of each factor fits the second-level cache
constexpr int kPitch = kDepth + 16;                      // not a power of two, which would crowd a few cache sets
constexpr int kDenseRows = kVectorBytes == 64 ? 12 : 6;  // a dense tile is so many rows of one strip
constexpr int kSparseVectors = 8, kSparseColumns = kSparseVectors * kLanes<float>;  // a sparse tile is one row
constexpr int kWord = 64;  // steps of depth in one mask, whose part of the right factor fits the first-level cache
// The sparse tile loads a vector for each multiplication, which wide vectors can least afford.
constexpr float kDensest = kVectorBytes == 64 ? 0.3 : 0.75;
constexpr float kZeros[kColumns] = {};

using Left = Packed<kPitch, kStrip>;
using Right = Packed<kStrip, kDepth * kStrip>;

struct Room {
  alignas(64) float left[kRows * kPitch];
  alignas(64) float right[kDepth * kColumns];
  alignas(64) V sums[kRows][kSparseVectors];
  uint64_t nonzero[kRows][kDepth / kWord];
};

// Where sums go: result = sum + bias + addend. The addend is the result so far, or zeros.
struct Target {
  float* result;
  const float *bias, *addend;
  int64_t stride, addend_stride;

  Target from(int row, int column) const {
    return {result + row * stride + column, bias + column, addend + row * addend_stride + column, stride,
            addend_stride};
  }

  void prefetch(int row, int columns) const {
    for (int column = 0; column < columns; column += 16) {
      __builtin_prefetch(result + row * stride + column), __builtin_prefetch(addend + row * addend_stride + column);
    }
  }

  template <class T>
  void put(int row, int column, T sum) const {
    sum += load<T>(bias + column) + load<T>(addend + row * addend_stride + column);
    store(result + row * stride + column, sum);
  }
};

void multiply_dense(const float* left, const float* right, int rows, int columns, int depth, const Target target) {
  V sums[kDenseRows][2] = {};
  for (int row = 0; row < kDenseRows; ++row) target.prefetch(row, kStrip);
  for (int k = 0; k < depth; ++k, ++left, right += kStrip) {
    const V first = load<V>(right), second = load<V>(right + kLanes<float>);
#pragma GCC unroll 12
    for (int row = 0; row < kDenseRows; ++row) {
      sums[row][0] += left[row * kPitch] * first, sums[row][1] += left[row * kPitch] * second;
    }
  }
  if (rows >= kDenseRows && columns >= kStrip) {
#pragma GCC unroll 24
    for (int i = 0; i < 2 * kDenseRows; ++i) target.put(i / 2, i % 2 * kLanes<float>, sums[i / 2][i % 2]);
    return;
  }
  float edge[kDenseRows][kStrip];
#pragma GCC unroll 24
  for (int i = 0; i < 2 * kDenseRows; ++i) store(edge[i / 2] + i % 2 * kLanes<float>, sums[i / 2][i % 2]);
  for (int row = 0; row < std::min(rows, kDenseRows); ++row) {
    for (int column = 0; column < std::min(columns, kStrip); ++column) target.put(row, column, edge[row][column]);
  }
}

// The same sums in the same order for kSparseColumns columns, without the terms whose left value is zero.
[[gnu::noinline]] void multiply_sparse(Room& room, const float* right, int rows, int depth, const Target target) {
  for (int start = 0; start < depth; start += kWord, right += kWord * kStrip) {
    for (int row = 0; row < rows; ++row) {
      const float* left = Left{room.left}.at(row, start);
      const bool is_last = start + kWord >= depth;
      if (is_last) target.prefetch(row + 2, kSparseColumns);
      V sums[kSparseVectors];
#pragma GCC unroll 8
      for (int i = 0; i < kSparseVectors; ++i) sums[i] = start ? room.sums[row][i] : V{};
      for (uint64_t bits = room.nonzero[row][start / kWord]; bits; bits &= bits - 1) {
        const size_t k = __builtin_ctzll(bits);
        const float* factors = right + k * kStrip;
#pragma GCC unroll 8
        for (int i = 0; i < kSparseVectors; ++i) {
          sums[i] += left[k] * load<V>(factors + i / 2 * kDepth * kStrip + i % 2 * kLanes<float>);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kSparseVectors; ++i) {
        is_last ? target.put(row, i * kLanes<float>, sums[i]) : void(room.sums[row][i] = sums[i]);
      }
    }
  }
}

// Marks the values of the left block that are not zero, and returns whether skipping the others pays.
bool find_nonzero(Room& room, int rows, int depth) {
  int count = 0;
  for (int row = 0; row < rows; ++row) {
    for (int start = 0; start < depth; start += kWord) {
      uint64_t bits = 0;
      for (int k = 0; k < kWord; k += kLanes<float>) {
        bits |= uint64_t(nonzero_lanes(load<V>(Left{room.left}.at(row, start) + k))) << k;
      }
      room.nonzero[row][start / kWord] = bits &= ~uint64_t(0) >> std::max(0, start + kWord - depth);
      count += __builtin_popcountll(bits);
    }
    if (count == (row + 1) * depth && row == 7) return false;  // no ReLU made this
  }
  return count < kDensest * rows * depth;
}

void multiply_block(Room& room, int rows, int columns, int depth, const Target& target) {
  const Right right{room.right};
  const int sparse =
      columns >= kSparseColumns && find_nonzero(room, rows, depth) ? columns - columns % kSparseColumns : 0;
  for (int column = 0; column < sparse; column += kSparseColumns) {
    multiply_sparse(room, right.at(0, column), rows, depth, target.from(0, column));
  }
  for (int row = 0; row < rows; row += kDenseRows) {
    for (int column = sparse; column < columns; column += kStrip) {
      multiply_dense(Left{room.left}.at(row, 0), right.at(0, column), rows - row, columns - column, depth,
                     target.from(row, column));
    }
  }
}

// Rows `top` to `bottom` of one product, in up to kColumns columns from `column` on.
void multiply_panel(const Matmul& task, int64_t matrix, int64_t top, int64_t bottom, int64_t column) {
  thread_local const auto room = std::make_unique<Room>();
  const int columns = std::min<int64_t>(kColumns, task.columns - column);
  for (int64_t k = 0; k < std::max<int64_t>(task.depth, 1); k += kDepth) {
    const int depth = std::min<int64_t>(kDepth, task.depth - k);
    const bool adds = k || task.accumulate;
    Right{room->right}.fill(task.right, matrix, k, column, depth, columns);
    for (int64_t row = top; row < bottom; row += kRows) {
      const int rows = std::min<int64_t>(kRows, bottom - row);
      float* result = task.result + (matrix * task.rows + row) * task.columns + column;
      const float* bias = task.bias && !k ? task.bias + column : kZeros;
      Left{room->left}.fill(task.left, matrix, row, k, rows, depth);
      multiply_block(*room, rows, columns, depth,
                     {result, bias, adds ? result : kZeros, task.columns, adds ? task.columns : 0});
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
  const int64_t height = divide_up(divide_up(task.rows, down), kDenseRows) * kDenseRows;
  down = divide_up(task.rows, height);
  parallel_for(panels * down, [&](int64_t index) {
    const int64_t top = index / across % down * height;
    multiply_panel(task, index / across / down, top, std::min(task.rows, top + height), index % across * kColumns);
  });
}

}  // namespace detlight
