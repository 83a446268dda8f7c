// One block a segment. A round decays the scores and finds the next best in the same pass, with a single barrier.
#include "soft_nms.h"

#include "cuda/device.cuh"

namespace detlight {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;

template <class T>
struct Choice {
  T score;
  int index;

  __device__ void challenge(const Choice& other) {
    if (other.score > score || (other.score == score && other.index < index)) *this = other;
  }
};

template <class T>
__device__ Choice<T> best_of_block(Choice<T> best, Choice<T> (&of_warps)[kWarps]) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    best.challenge({__shfl_xor_sync(kWholeWarp, best.score, step), __shfl_xor_sync(kWholeWarp, best.index, step)});
  }
  if (lane_index() == 0) of_warps[warp_index()] = best;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) best.challenge(of_warps[warp]);
  return best;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) suppress_softly(const __grid_constant__ SoftNmsTask<T> task) {
  __shared__ Choice<T> of_warps[2][kWarps];  // rounds alternate, so a fast warp cannot overwrite what a slow one reads
  constexpr T kGone = SoftNmsTask<T>::kGone;
  const int64_t first = blockIdx.x * task.size, first_kept = blockIdx.x * task.top_k;
  const Box<T>* boxes = task.boxes + first;
  T* scores = task.workspace + first;  // each entry is only ever touched by one thread

  Choice<T> best = {kGone, -1};
  for (int i = threadIdx.x; i < task.size; i += kThreads) {
    best.challenge({scores[i] = task.drop_if_low(task.scores[first + i]), i});
  }
  int64_t count = 0;
  for (; count < task.top_k; ++count) {
    const Choice<T> chosen = best_of_block(best, of_warps[count % 2]);
    if (chosen.index < 0) break;
    if (threadIdx.x == 0)
      task.keep[first_kept + count] = chosen.index, task.kept_scores[first_kept + count] = chosen.score;
    const Box<T> box = boxes[chosen.index];
    best = {kGone, -1};
    for (int i = threadIdx.x; i < task.size; i += kThreads) {
      if (scores[i] == kGone) continue;
      best.challenge({scores[i] = i == chosen.index ? kGone : task.decay(scores[i], iou_or_zero(box, boxes[i])), i});
    }
  }
  for (int64_t i = count + threadIdx.x; i < task.top_k; i += kThreads) {
    task.keep[first_kept + i] = -1, task.kept_scores[first_kept + i] = 0;
  }
}

}  // namespace

template <class T>
void run(const SoftNmsTask<T>& task) {
  launch(suppress_softly<T>, task.segments, 1, kThreads, task);
}

template void run(const SoftNmsTask<float>&);
template void run(const SoftNmsTask<double>&);

}  // namespace detlight
