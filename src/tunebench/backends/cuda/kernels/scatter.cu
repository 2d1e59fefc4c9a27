// A thread takes one element, and finds its updates among them all, sorted by where they go. So it
// needs no atomics, and every run gives the same result.
//
// NUMBER    the type that it computes in
// JOIN      how an update meets what is there
#include "ranked.cuh"

namespace typed {
template <typename T>
DEVICE T replace(T, T update) {
  return update;
}
}  // namespace typed

// x: [batch, length, width], updates: [batch, total, width], sorted: [batch, lists, total], where
// each column has a list of its own, or all share one
extern "C" __global__ void scatter(const IN* x, const UPDATE* updates, const Ranked<float>* sorted,
                                   OUT* y, int count, Divisor length, Divisor width, int total,
                                   int lists) {
  begin_short_kernel();
  if (global_thread() >= count) return;
  int item = global_thread();
  const int column = width.split(item);
  const float row = length.split(item);
  const Ranked<float>* list = sorted + (item * lists + (lists > 1 ? column : 0)) * total;

  int low = 0;
  for (int high = total; low < high;) {
    const int middle = (low + high) / 2;
    if (list[middle].key < row)
      low = middle + 1;
    else
      high = middle;
  }
  NUMBER value = as<NUMBER>(x[global_thread()]);
  for (; low < total && list[low].key == row; ++low) {
    const int at = (item * total + list[low].row) * width.value + column;
    value = typed::JOIN<NUMBER>(value, as<NUMBER>(updates[at]));
  }
  store(y + global_thread(), stored_as<OUT>(Pack<NUMBER, 1>{{value}}));
}
