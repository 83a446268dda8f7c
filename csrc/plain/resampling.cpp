// AP on many bootstrap samples of the images at once. detlight/studies/analysis/resampling.py describes the arrays.
#include <algorithm>
#include <cstdint>
#include <vector>

namespace {

enum Outcome : int8_t { kFalsePositive = 0, kTruePositive = 1, kIgnored = 2 };

void add(int32_t* __restrict sums, const int16_t* __restrict weights, int32_t sign, int64_t samples) {
  for (int64_t s = 0; s < samples; ++s) sums[s] += int16_t(sign * weights[s]);
}

// The running counts of one class in one area range, for each threshold and sample.
struct Tally {
  int64_t thresholds, samples;
  // Most detections are false at every threshold. They are counted once, in `always_false`, and the rest in `judged`.
  std::vector<int32_t> always_false, judged, hits;

  Tally(int64_t thresholds, int64_t samples)
      : thresholds(thresholds),
        samples(samples),
        always_false(samples),
        judged(thresholds * samples),
        hits(thresholds * samples) {}

  void count(const Outcome* outcome, const int16_t* weights, int32_t sign) {
    if (std::count(outcome, outcome + thresholds, kFalsePositive) == thresholds) {
      return add(always_false.data(), weights, sign, samples);
    }
    for (int64_t t = 0; t < thresholds; ++t) {
      if (outcome[t] != kIgnored) add(&judged[t * samples], weights, sign, samples);
      if (outcome[t] == kTruePositive) add(&hits[t * samples], weights, sign, samples);
    }
  }
};

// [most objects + 1, samples] how many recall levels each number of true positives reaches.
std::vector<uint8_t> levels_reached(const int32_t* objects, int64_t samples, const double* levels,
                                    int64_t level_count) {
  const int64_t most = *std::max_element(objects, objects + samples);
  std::vector<uint8_t> reached((most + 1) * samples);
  for (int64_t hits = 0; hits <= most; ++hits) {
    for (int64_t s = 0; s < samples; ++s) {
      int64_t level = hits ? reached[(hits - 1) * samples + s] : 0;
      while (level < level_count && levels[level] <= double(hits) / std::max(objects[s], 1)) ++level;
      reached[hits * samples + s] = level;
    }
  }
  return reached;
}

}  // namespace

// The detections of one class, best first; detection i has its outcomes at `outcomes + i * stride`.
// The second pass takes them out again, worst first, so that the precision's envelope is a running maximum.
extern "C" void resample_class(int64_t count, const Outcome* outcomes, int64_t stride, int64_t thresholds,
                               const int64_t* images, const int16_t* image_counts, const int32_t* objects,
                               int64_t samples, const double* levels, int64_t level_count, double* ap) {
  Tally tally(thresholds, samples);
  for (int64_t i = 0; i < count; ++i) tally.count(outcomes + i * stride, image_counts + images[i] * samples, 1);

  const std::vector<uint8_t> reached = levels_reached(objects, samples, levels, level_count);
  std::vector<double> envelope(thresholds * samples);
  std::fill_n(ap, thresholds * samples, 0.0);
  for (int64_t i = count; i-- > 0;) {
    const int16_t* weights = image_counts + images[i] * samples;
    for (int64_t t = 0; t < thresholds; ++t) {
      if (outcomes[i * stride + t] != kTruePositive) continue;
      const int32_t *hits = &tally.hits[t * samples], *judged = &tally.judged[t * samples];
      double *best = &envelope[t * samples], *sum = ap + t * samples;
      for (int64_t s = 0; s < samples; ++s) {
        best[s] = std::max(best[s], double(hits[s]) / std::max(judged[s] + tally.always_false[s], 1));
      }
      for (int64_t s = 0; s < samples; ++s) {
        sum[s] += best[s] * (reached[hits[s] * samples + s] - reached[(hits[s] - weights[s]) * samples + s]);
      }
    }
    tally.count(outcomes + i * stride, weights, -1);
  }
  for (int64_t cell = 0; cell < thresholds * samples; ++cell) {
    ap[cell] = (ap[cell] + envelope[cell] * reached[cell % samples]) / level_count;  // the level at a recall of 0
  }
}
