// Batched matrix products on the CPU. Unlike a BLAS, they skip the zeros that a ReLU leaves in the left factor, read a
// convolution's windows in place, and take float32 weights beside bf16 maps.
#pragma once

#include "maps.h"

namespace detlight {

constexpr int kWindowChannels = 32;  // the channels under windows are a multiple of this

struct Matrices {
  Values values;
  bool by_columns;  // whether a line, which lies side by side in memory, is a column instead of a row
  int64_t batch_stride, line_stride;
  // If this [rows, taps] table is not null, each row is the `channels` values of each line that the table lists for
  // it. -1 stands for zeros.
  const int64_t* windows;
  int64_t taps, channels;
};

// Each sum is taken in one fixed order, whatever the other sizes, the zeros and the number of threads.
// If `left` is bf16 and the processor multiplies those, `right` is rounded to bf16 too.
struct Matmul {
  int64_t batch, rows, columns, depth;
  Matrices left;   // [batch, rows, depth]
  Matrices right;  // [batch, depth, columns]
  Values result;   // [batch, rows, columns]
  Epilogue epilogue;
};

void run(const Matmul& task);

}  // namespace detlight
