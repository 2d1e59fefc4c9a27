// One pass of a merge sort that keeps only the start of each run. A thread takes one entry, and
// counts those that precede it in the WAYS runs that are to become one.
//
// KEY       the type that values are compared in
// LARGEST   whether they descend. Among equals the earlier row precedes, or the LAST
// FIRST     whether it reads the tensor itself, each of whose values is a run of one
// TO_ROWS   whether it writes the rows alone, as floats [batch, kept, width]
#include "ranked.cuh"

using Entry = Ranked<KEY>;

DEVICE bool precedes(const Entry& a, const Entry& b) {
  if (a.key != b.key) return LARGEST ? a.key > b.key : a.key < b.key;
  return LAST ? a.row > b.row : a.row < b.row;
}

// source: [batch, length, width] if FIRST, else entries [columns, length] in runs of `run`, of
// which the last may be short. target: entries [columns, merged] in runs of `kept`.
extern "C" __global__ void merge_runs(const void* source, void* target, int count, Divisor length,
                                      Divisor width, Divisor run, int kept, int merged) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  int column = global_thread();
  const int place = length.split(column);
  int item = column, own_run = place;
  const int inner = width.split(item);
  int rank = run.split(own_run);

  const auto entry_at = [&](int at) {
    if constexpr (FIRST) {
      const IN* x = static_cast<const IN*>(source);
      return Entry{key_of<KEY>(x[(item * length.value + at) * width.value + inner]), at};
    } else {
      return static_cast<const Entry*>(source)[column * length.value + at];
    }
  };
  const Entry own = entry_at(place);
  const int group = own_run / WAYS;
  for (int other = group * WAYS; other < (group + 1) * WAYS && rank < kept; ++other) {
    if (other == own_run) continue;
    const int start = min(other * run.value, length.value);
    int low = start, high = min(start + run.value, length.value);
    while (low < high) {
      const int middle = (low + high) / 2;
      if (precedes(entry_at(middle), own))
        low = middle + 1;
      else
        high = middle;
    }
    rank += low - start;
  }

  if (rank >= kept) return;
  if constexpr (TO_ROWS)
    static_cast<float*>(target)[(item * kept + rank) * width.value + inner] = own.row;
  else
    static_cast<Entry*>(target)[column * merged + group * kept + rank] = own;
}
