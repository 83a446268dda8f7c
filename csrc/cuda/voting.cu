// One warp for each kept box; its lanes share out the voters.
#include "voting.h"

#include "cuda/device.cuh"

namespace detlight {
namespace {

constexpr int kWarps = 4;

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) vote(const __grid_constant__ VotingTask<T> task) {
  const int64_t slot = int64_t(blockIdx.x) * kWarps + warp_index();
  if (slot >= task.segments * task.kept) return;
  const int64_t first = slot / task.kept * task.size, index = task.keep[slot];
  Box<T> result = task.without_box(index);
  if (task.has_box(index)) {
    const Box<T> kept = task.boxes[first + index];
    Tally<T> tally;
    for (int64_t at = first + lane_index(); at < first + task.size; at += kWarp) {
      if (!task.valid[at]) continue;
      const Box<T> voter = task.boxes[at];
      if (intersection(kept, voter) > 0) tally.add(kept, voter, precisions(task.variances[at]), task.sigma_t);
    }
    result = tally.move(kept, [](T value) { return fold_warp(value, [](T a, T b) { return a + b; }); });
  }
  if (lane_index() == 0) task.voted[slot] = result;
}

}  // namespace

template <class T>
void run(const VotingTask<T>& task) {
  launch(vote<T>, divide_up(task.segments * task.kept, kWarps), 1, kWarps * kWarp, task);
}

template void run(const VotingTask<float>&);
template void run(const VotingTask<double>&);

}  // namespace detlight
