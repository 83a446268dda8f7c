#include "transpose.h"

#include "cpu/simd.h"

namespace detlight {
namespace {

constexpr int kSide = 4, kColumnsPerJob = 64;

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
