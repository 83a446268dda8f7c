// Copies a block of a matrix into the order in which the product reads it (Goto and van de Geijn, 2008).
#pragma once

#include <algorithm>

#include "cpu/simd.h"
#include "matmul.h"

namespace detlight {

constexpr int kStrip = 2 * kLanes<float>;  // columns that lie side by side in any layout

template <int RowPitch, int StripPitch>
struct Packed {
  float* data;

  float* at(unsigned row, unsigned column) const {
    return data + row * RowPitch + column / kStrip * StripPitch + column % kStrip;
  }

  // Takes `rows` by `columns` values from (top, left) on, and fills the last strip with zeros.
  void fill(const Matrices& matrices, int64_t matrix, int64_t top, int64_t left, int rows, int columns) const {
    const float* source = matrices.data + matrix * matrices.batch_stride;
    const int64_t down = matrices.row_stride, across = matrices.column_stride;
    if (columns % kStrip) {
      for (int row = 0; row < rows; ++row) std::fill_n(at(row, columns / kStrip * kStrip), kStrip, 0.f);
    }
    if (matrices.windows) return gather(matrices, source, top, left, rows, columns);
    source += top * down + left * across;
    if (across != 1) return transpose(source, down, across, rows, columns);
    for (int row = 0; row < rows; ++row) copy(source + row * down, row, 0, columns);
  }

 private:
  void copy(const float* source, int row, int column, int end) const {
    while (column < end) {
      const int count = std::min(kStrip - column % kStrip, end - column);
      if (count == kStrip) {
        for (int i = 0; i < kStrip; i += kLanes<float>) store(at(row, column) + i, load<Vec<float>>(source + i));
      } else {
        std::copy_n(source, count, at(row, column));
      }
      column += count, source += count;
    }
  }

  void gather(const Matrices& matrices, const float* source, int64_t top, int64_t left, int rows, int columns) const {
    static constexpr float kZeros[256] = {};
    for (int column = 0, count; column < columns; column += count) {
      const int64_t tap = (left + column) / matrices.channels, channel = (left + column) % matrices.channels;
      count = std::min<int64_t>({columns - column, matrices.channels - channel, std::size(kZeros)});
      for (int row = 0; row < rows; ++row) {
        const int64_t cell = matrices.windows[(top + row) * matrices.taps + tap];
        copy(cell < 0 ? kZeros : source + cell * matrices.row_stride + channel, row, column, column + count);
      }
    }
  }

  void transpose(const float* source, int64_t down, int64_t across, int rows, int columns) const {
    const int whole_rows = down == 1 ? rows / 4 * 4 : 0, whole_columns = columns / 4 * 4;
    for (int column = 0; column < whole_columns; column += 4) {
      for (int row = 0; row < whole_rows; row += 4) {
        __builtin_prefetch(source + (column + 8 + row / 4 % 4) * across + row);
        transpose_square(source + column * across + row, across, at(row, column), RowPitch);
      }
    }
    for (int column = 0; column < columns; ++column) {
      for (int row = column < whole_columns ? whole_rows : 0; row < rows; ++row) {
        *at(row, column) = source[row * down + column * across];
      }
    }
  }
};

}  // namespace detlight
