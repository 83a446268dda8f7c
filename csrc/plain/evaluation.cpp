// The evaluator's two loops: matching detections to objects, and turning the matches into precision and recall.
// detlight/metrics/matching.py and curves.py check the input and describe the arrays.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace {

enum Outcome : int8_t { kFalsePositive = 0, kTruePositive = 1, kIgnored = 2 };
enum Kind : int8_t { kOrdinary = 0, kDifficult = 1, kCrowd = 2 };

struct Rectangle {
  double x1, y1, x2, y2;
  double area() const { return (x2 - x1) * (y2 - y1); }
};

// Has no branch, since nearly all of its pairs are far apart in some unpredictable direction.
double intersection(const Rectangle& a, const Rectangle& b) {
  const double width = std::min(a.x2, b.x2) - std::max(a.x1, b.x1);
  const double height = std::min(a.y2, b.y2) - std::max(a.y1, b.y1);
  return (width + std::abs(width)) * (height + std::abs(height)) / 4;
}

// A crowd is scored by how much of the detection it covers, with GIoU too.
double overlap(const Rectangle& a, const Rectangle& b, bool crowd, bool giou) {
  const double shared = intersection(a, b);
  if (crowd) return shared / a.area();
  const double either = a.area() + b.area() - shared;
  if (!giou) return shared / either;
  const Rectangle hull{std::min(a.x1, b.x1), std::min(a.y1, b.y1), std::max(a.x2, b.x2), std::max(a.y2, b.y2)};
  return shared / either - (hull.area() - either) / hull.area();
}

// An object that one detection overlaps enough for the lowest threshold.
struct Candidate {
  int64_t object;
  double overlap;
  Kind kind;
  const bool* counted;  // [ranges]
  uint8_t* taken;       // [ranges * thresholds]
};

// COCO: the best object that is still free, preferring those that count. The last wins a tie.
const Candidate* choose_like_coco(const std::vector<Candidate>& candidates, double threshold, int range, int cell) {
  const Candidate* best = nullptr;
  for (const Candidate& next : candidates) {
    if (next.overlap < threshold || (next.kind == kOrdinary && next.taken[cell])) continue;
    const bool alike = best && next.counted[range] == best->counted[range];
    if (!best || (alike ? next.overlap >= best->overlap : next.counted[range])) best = &next;
  }
  return best;
}

// VOC: the best object, and none if that is taken. The first wins a tie. Crowds, which VOC lacks, come last.
const Candidate* choose_like_voc(const std::vector<Candidate>& candidates, double threshold, int, int cell) {
  const Candidate *best = nullptr, *crowd = nullptr;
  for (const Candidate& next : candidates) {
    if (next.overlap <= threshold) continue;
    if (next.kind == kCrowd) {
      crowd = &next;
    } else if (!best || next.overlap > best->overlap) {
      best = &next;
    }
  }
  return best && (best->kind == kDifficult || !best->taken[cell]) ? best : crowd;
}

// Precision and recall just after a true positive; the curve's envelope depends on no other points.
struct Point {
  double recall, precision;
};

// Makes precision fall with recall, reads it at each recall level, and returns the area under the curve.
double interpolate(std::vector<Point>& curve, const double* levels, int64_t level_count, double* precision) {
  double best = 0, area = 0;
  for (size_t i = curve.size(); i-- > 0;) {
    best = curve[i].precision = std::max(best, curve[i].precision);
    area += best * (curve[i].recall - (i ? curve[i - 1].recall : 0));
  }
  size_t point = 0;
  for (int64_t level = 0; level < level_count; ++level) {
    while (point < curve.size() && curve[point].recall < levels[level]) ++point;
    precision[level] = point < curve.size() ? curve[point].precision : 0;
  }
  return area;
}

}  // namespace

extern "C" {

// The detections come class by class, best first. Thresholds ascend.
void match_detections(int64_t count, const int64_t* images, const int32_t* classes, const Rectangle* boxes,
                      int64_t image_count, const int64_t* offsets, const int32_t* object_classes,
                      const Rectangle* object_boxes, const Kind* kinds, const bool* counted, int64_t range_count,
                      const double* ranges, int64_t threshold_count, const double* thresholds, int64_t cap, bool voc,
                      bool giou, Outcome* outcomes, int64_t* objects, int64_t* ranks) {
  constexpr double kRounding = 1e-9;  // (x + 32) - x need not be 32, and a range includes both its ends
  const int64_t cells = range_count * threshold_count;
  const auto choose = voc ? choose_like_voc : choose_like_coco;
  std::vector<uint8_t> taken(offsets[image_count] * cells);
  std::vector<int64_t> seen(image_count), seen_class(image_count, -1);
  std::vector<Candidate> candidates;

  for (int64_t i = 0; i < count; ++i) {
    const int64_t image = images[i];
    if (seen_class[image] != classes[i]) seen[image] = 0, seen_class[image] = classes[i];
    ranks[i] = seen[image]++;
    objects[i] = -1;

    candidates.clear();
    const double area = boxes[i].area();
    const double too_little = std::max(0.0, 0.99 * thresholds[0] * area);  // no overlap exceeds intersection / area
    double highest = 0;
    for (int64_t object = offsets[image]; object < offsets[image + 1] && ranks[i] < cap; ++object) {
      if ((object_classes[object] != classes[i]) | (intersection(boxes[i], object_boxes[object]) <= too_little))
        continue;
      const double value = overlap(boxes[i], object_boxes[object], kinds[object] == kCrowd, giou);
      if (value < thresholds[0]) continue;
      highest = std::max(highest, value);
      candidates.push_back({object, value, kinds[object], counted + object * range_count, &taken[object * cells]});
    }

    for (int range = 0; range < range_count; ++range) {
      const bool inside = ranges[2 * range] - kRounding <= area && area <= ranges[2 * range + 1] + kRounding;
      Outcome* outcome = outcomes + i * cells + range * threshold_count;
      std::fill_n(outcome, threshold_count, inside && ranks[i] < cap ? kFalsePositive : kIgnored);
      for (int step = 0; step < threshold_count && thresholds[step] <= highest; ++step) {
        const int cell = range * threshold_count + step;
        const Candidate* match = choose(candidates, thresholds[step], range, cell);
        if (!match) continue;
        match->taken[cell] = true;
        outcome[step] = match->counted[range] ? kTruePositive : kIgnored;
        if (cell == 0) objects[i] = match->object;
      }
    }
  }
}

// Class c owns the detections starts[c]:starts[c + 1]; each counts weights[i] times.
void trace_curves(int64_t class_count, const int64_t* starts, const Outcome* outcomes, const int32_t* weights,
                  const double* object_counts, int64_t range_count, int64_t threshold_count, int64_t level_count,
                  const double* levels, double* precision, double* areas, double* recall) {
  const int64_t cells = range_count * threshold_count;
  std::vector<std::vector<Point>> curves(cells);
  std::vector<int32_t> hits(cells), judged(cells);

  for (int64_t c = 0; c < class_count; ++c) {
    for (int64_t i = starts[c]; i < starts[c + 1]; ++i) {
      const Outcome* outcome = outcomes + i * cells;
      const int32_t weight = weights[i];
      int seen = 0;
      for (int64_t cell = 0; cell < cells; ++cell) {
        judged[cell] += outcome[cell] == kIgnored ? 0 : weight;
        seen |= outcome[cell];
      }
      if (!(seen & kTruePositive) || weight == 0) continue;
      for (int64_t cell = 0; cell < cells; ++cell) {
        if (outcome[cell] != kTruePositive) continue;
        const double found = hits[cell] += weight;
        curves[cell].push_back({found / object_counts[c * range_count + cell / threshold_count], found / judged[cell]});
      }
    }
    for (int64_t cell = 0; cell < cells; ++cell) {
      const int64_t out = c * cells + cell;
      areas[out] = interpolate(curves[cell], levels, level_count, precision + out * level_count);
      recall[out] = curves[cell].empty() ? 0 : curves[cell].back().recall;
      curves[cell].clear();
      hits[cell] = judged[cell] = 0;
    }
  }
}

}  // extern "C"
