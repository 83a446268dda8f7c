// It has no CUDA twin: cuBLAS needs no help.
#ifndef DETLIGHT_CUDA

#include "matmul.h"

#include "bindings/support.h"

namespace detlight {
namespace {

Matrices view(const Tensor& matrices, int64_t batch, int64_t rows, int64_t columns) {
  STD_TORCH_CHECK(matrices.scalar_type() == ScalarType::Float && matrices.sizes().equals({batch, rows, columns}),
                  "expected float32 matrices that fit each other");
  return {input<float>(matrices), matrices.stride(0), matrices.stride(1), matrices.stride(2)};
}

void multiply(const Tensor& result, const Tensor& left, const Tensor& right, const float* bias, bool accumulate) {
  const int64_t batch = left.size(0), rows = left.size(1), depth = left.size(2), columns = right.size(2);
  view(result, batch, rows, columns);
  STD_TORCH_CHECK(result.is_contiguous(), "expected a dense result");
  run(Matmul{batch, rows, columns, depth, view(left, batch, rows, depth), view(right, batch, depth, columns), bias,
             accumulate, output<float>(result)});
}

Tensor matmul_op(Tensor left, Tensor right, std::optional<Tensor> bias) {
  if (bias) bias = dense(*bias);
  STD_TORCH_CHECK(!bias || (bias->numel() == right.size(2) && bias->scalar_type() == ScalarType::Float), "wrong bias");
  const Tensor result = allocate(left, {left.size(0), left.size(1), right.size(2)}, ScalarType::Float);
  multiply(result, left, right, input<float>(bias), false);
  return result;
}

void add_matmul_op(Tensor result, Tensor left, Tensor right) { multiply(result, left, right, nullptr, true); }

}  // namespace

DETLIGHT_REGISTER(library) {
  library.impl("matmul", TORCH_BOX(&matmul_op));
  library.impl("add_matmul", TORCH_BOX(&add_matmul_op));
}

}  // namespace detlight

#endif
