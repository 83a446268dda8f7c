// What the CPU's convolution kernels read and write.
#pragma once

#include "runtime.h"

namespace detlight {

// Stored as float32 or as bf16. Sums are always taken in float32.
struct Values {
  void* data;
  bool is_bf16;

  int size() const { return is_bf16 ? sizeof(BFloat16) : sizeof(float); }

  // Calls body with a pointer of their type.
  template <class Body>
  void visit(const Body& body) const {
    is_bf16 ? body(static_cast<BFloat16*>(data)) : body(static_cast<float*>(data));
  }
};

struct Maps {
  Values values;  // [images, height, width, channels]
  int64_t images, height, width, channels;
};

// A kernel stores relu(sum * scale + bias + addend), which saves a pass over the result for each. Any may be left out.
struct Epilogue {
  const float *scale, *bias;  // [channels]
  const void* addend;         // of the result's shape and type; it may be the result
  bool relu;
};

}  // namespace detlight
