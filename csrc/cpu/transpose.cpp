#include "transpose.h"

#include "cpu/simd.h"

namespace detlight {
namespace {

constexpr int kSide = 4, kColumnsPerJob = 64;

template <class T>
void transpose_square(const T* source, int64_t source_stride, T* destination, int64_t destination_stride) {
  using V = Vec<T, kSide>;
  V rows[kSide];
  for (int i = 0; i < kSide; ++i) std::memcpy(rows + i, source + i * source_stride, sizeof(V));
  for (int round = 0; round < 2; ++round) {
    const V a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = V{a[0], c[0], a[1], c[1]}, rows[1] = V{a[2], c[2], a[3], c[3]};
    rows[2] = V{b[0], d[0], b[1], d[1]}, rows[3] = V{b[2], d[2], b[3], d[3]};
  }
  for (int i = 0; i < kSide; ++i) std::memcpy(destination + i * destination_stride, rows + i, sizeof(V));
}

}  // namespace

template <class T>
void transpose_columns(const TransposeTask<T>& task, int64_t matrix, int64_t begin, int64_t end) {
  const int64_t rows = task.rows, columns = task.columns;
  const T* source = task.source + matrix * rows * columns;
  T* destination = task.destination + matrix * rows * columns;
  if (rows < kSide || end - begin < kSide) {
    for (int64_t column = begin; column < end; ++column) {
      for (int64_t row = 0; row < rows; ++row) destination[column * rows + row] = source[row * columns + column];
    }
    return;
  }
  // The last square of each axis steps back to fit, and writes a few values again.
  for (int64_t x = begin; x < end; x += kSide) {
    for (int64_t y = 0; y < rows; y += kSide) {
      const int64_t row = smaller(y, rows - kSide), column = smaller(x, end - kSide);
      transpose_square(source + row * columns + column, columns, destination + column * rows + row, rows);
    }
  }
}

template <class T>
void run(const TransposeTask<T>& task) {
  const int64_t jobs_per_matrix = divide_up(task.columns, kColumnsPerJob);
  parallel_for(task.matrices * jobs_per_matrix, [&](int64_t job) {
    const int64_t begin = job % jobs_per_matrix * kColumnsPerJob;
    transpose_columns(task, job / jobs_per_matrix, begin, smaller(task.columns, begin + kColumnsPerJob));
  });
}

template void transpose_columns(const TransposeTask<float>&, int64_t, int64_t, int64_t);
template void transpose_columns(const TransposeTask<double>&, int64_t, int64_t, int64_t);
template void run(const TransposeTask<float>&);
template void run(const TransposeTask<double>&);

}  // namespace detlight
