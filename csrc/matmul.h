// Batched float32 matrix products on the CPU, for processors on which torch's BLAS leaves most of the speed unused.
#pragma once

#include "runtime.h"

namespace detlight {

struct Matrices {
  const float* data;
  int64_t batch_stride, row_stride, column_stride;
};

// Each sum is taken in one fixed order, whatever the other sizes and the number of threads.
struct Matmul {
  int64_t batch, rows, columns, depth;
  Matrices left;      // [batch, rows, depth]
  Matrices right;     // [batch, depth, columns]
  const float* bias;  // [columns], or null
  bool accumulate;    // add to the result instead of replacing it
  float* result;      // [batch, rows, columns]
};

void run(const Matmul& task);

}  // namespace detlight
