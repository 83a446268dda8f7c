#include "voting.h"

#include "cpu/neighbours.h"

namespace detlight {
namespace {

template <class T>
struct Voters {
  Box<Vec<T>> boxes, precisions;  // unused lanes hold empty boxes, which overlap nothing
};

template <class T>
void vote_in_segment(const VotingTask<T>& task, int64_t segment) {
  const int64_t first = segment * task.size;
  BoxBlocks<T, Voters<T>> voters(task.size);
  for (const int32_t i :
       neighbours_together(task.boxes + first, task.size, [&](int32_t i) { return task.valid[first + i]; })) {
    const int lane = voters.add(task.boxes[first + i]);
    set_lane(voters.blocks.back().precisions, lane, precisions(task.variances[first + i]));
  }
  for (int64_t slot = segment * task.kept; slot < (segment + 1) * task.kept; ++slot) {
    const int64_t index = task.keep[slot];
    if (!task.has_box(index)) {
      task.voted[slot] = task.without_box(index);
      continue;
    }
    const Box<Vec<T>> kept = splat_box(task.boxes[first + index]);
    Tally<Vec<T>> tally;
    voters.for_each_overlapping(task.boxes[first + index], [&, sigma_t = task.sigma_t](const Voters<T>& block, size_t) {
      tally.add(kept, block.boxes, block.precisions, sigma_t);
    });
    task.voted[slot] =
        tally.move(task.boxes[first + index], [](Vec<T> lanes) { return fold_lanes(lanes, std::plus<>()); });
  }
}

}  // namespace

template <class T>
void run(const VotingTask<T>& task) {
  parallel_for(task.segments, [&](int64_t segment) { vote_in_segment(task, segment); });
}

template void run(const VotingTask<float>&);
template void run(const VotingTask<double>&);

}  // namespace detlight
