// Batched float32 matrix products on the CPU. Unlike a BLAS, they skip the zeros that a ReLU leaves in the left factor,
// and read a convolution's windows in place.
#pragma once

#include "runtime.h"

namespace detlight {

struct Matrices {
  const float* data;
  int64_t batch_stride, row_stride, column_stride;
  // If this [rows, taps] table is not null, each row is the `channels` values of each row of `data` that the table
  // lists for it. -1 stands for zeros.
  const int64_t* windows;
  int64_t taps, channels;
};

// Each sum is taken in one fixed order, whatever the other sizes, the zeros and the number of threads.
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
