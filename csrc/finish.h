// What follows a convolution on a GPU, in one pass over its result: relu(values + bias + addend), in place.
#pragma once

#include "runtime.h"

namespace detlight {

template <class F>
struct FinishTask {
  int64_t count;  // of values
  int channels;   // the last axis
  F* values;
  const Sum<F>* bias;  // [channels]
  const F* addend;     // like the values, or null
  bool relu;
};

template <class F>
void run(const FinishTask<F>& task);

}  // namespace detlight
