#include "soft_nms.h"

#include <algorithm>

#include "cpu/neighbours.h"

namespace detlight {
namespace {

// The boxes still in the running.
template <class T>
class Candidates {
 public:
  static constexpr T kGone = SoftNmsTask<T>::kGone;
  struct Choice {
    Box<T> box;
    T score;
    int64_t index;
  };

  void add(const Choice& choice) {
    const int lane = added_++ % kLanes<T>;
    if (lane == 0) blocks_.push_back(Block{Box<Vec<T>>{}, splat(kGone), IntVec<T>{}});
    set_lane(blocks_.back().boxes, lane, choice.box);
    blocks_.back().scores[lane] = choice.score, blocks_.back().indices[lane] = choice.index;
  }

  void decay_around(const Box<T>& chosen, const SoftNmsTask<T> task) {
    const Box<Vec<T>> box = splat_box(chosen);
    for_each_overlapping(blocks_, box,
                         [&](Block& block) { block.scores = task.decay(block.scores, iou(box, block.boxes)); });
  }

  // Of equal scores, the lowest index wins. The index is -1 if nothing is left.
  Choice take_best() {
    Vec<T> highest = splat(kGone);
    IntVec<T> live = {};
    for (const Block& block : blocks_) highest = larger(highest, block.scores), live -= block.scores > kGone;
    const T score = fold_lanes(highest, larger<T>);
    if (score == kGone) return {{}, kGone, -1};

    Block* winner = nullptr;
    int winning_lane = 0;
    for (Block& block : blocks_) {
      if (!any(block.scores == score)) continue;
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (block.scores[lane] != score || (winner && winner->indices[winning_lane] < block.indices[lane])) continue;
        winner = &block, winning_lane = lane;
      }
    }
    const Choice choice = winner->at(winning_lane);
    winner->scores[winning_lane] = kGone;
    if (fold_lanes(live, std::plus<>()) + kLanes<T> < added_ * 2 / 3) close_gaps();
    return choice;
  }

 private:
  struct Block {
    Box<Vec<T>> boxes;
    Vec<T> scores;
    IntVec<T> indices;
    Choice at(int lane) const { return {get_lane<T>(boxes, lane), scores[lane], indices[lane]}; }
  };

  void close_gaps() {
    Candidates remaining;
    remaining.blocks_.reserve(blocks_.size());
    for (const Block& block : blocks_) {
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        if (block.scores[lane] > kGone) remaining.add(block.at(lane));
      }
    }
    *this = std::move(remaining);
  }

  std::vector<Block> blocks_;
  int64_t added_ = 0;
};

template <class T>
void suppress_segment(const SoftNmsTask<T>& task, int64_t segment) {
  const Box<T>* boxes = task.boxes + segment * task.size;
  const T* scores = task.scores + segment * task.size;
  Candidates<T> pool;
  for (const int32_t i :
       neighbours_together(boxes, task.size, [&](int32_t i) { return scores[i] > task.score_threshold; })) {
    pool.add({boxes[i], scores[i], i});
  }
  int64_t* keep = task.keep + segment * task.top_k;
  T* kept_scores = task.kept_scores + segment * task.top_k;
  std::fill_n(keep, task.top_k, -1);
  std::fill_n(kept_scores, task.top_k, 0);
  for (int64_t count = 0; count < task.top_k; ++count) {
    const auto choice = pool.take_best();
    if (choice.index < 0) break;
    keep[count] = choice.index, kept_scores[count] = choice.score;
    pool.decay_around(choice.box, task);
  }
}

}  // namespace

template <class T>
void run(const SoftNmsTask<T>& task) {
  parallel_for(task.segments, [&](int64_t segment) { suppress_segment(task, segment); });
}

template void run(const SoftNmsTask<float>&);
template void run(const SoftNmsTask<double>&);

}  // namespace detlight
