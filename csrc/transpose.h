// Changes between channels first and channels last on the CPU, where torch's own copy takes longer than RoIAlign.
#pragma once

#include "runtime.h"

namespace detlight {

template <class T>
struct TransposeTask {
  int64_t matrices, rows, columns;
  const T* source;  // [matrices, rows, columns]
  T* destination;   // [matrices, columns, rows]
};

// Columns `begin` to `end` of one matrix, on the calling thread.
template <class T>
void transpose_columns(const TransposeTask<T>& task, int64_t matrix, int64_t begin, int64_t end);

template <class T>
void run(const TransposeTask<T>& task);

}  // namespace detlight
