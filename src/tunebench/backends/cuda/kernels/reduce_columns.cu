// Combines the rows of each item by FUNCTION. A block takes a slice of the columns of one.
#include "columns.cuh"
#include "source.cuh"

// x: [batch, length, vectors * VECTOR]. `neutral` is what FUNCTION leaves a value unchanged with.
extern "C" __global__ void __launch_bounds__(1024)
    reduce_columns(Source x, OUT* y, int length, int vectors, int slice, Divisor slices,
                   float neutral, float scale) {
  admit_successor();
  int item = blockIdx.x;
  const int first = slices.split(item) * slice;
  const Columns own(length, min(slice, vectors - first));
  await_predecessor();

  Values total = filled<VECTOR>(neutral);
  own.for_rows<4>(
      [&](int row) { return x(((item * length + row) * vectors + first + own.vector) * VECTOR); },
      [&](int, const Values& values) { total = each<fn::FUNCTION>(total, values); });
  y += (item * vectors + first) * VECTOR;
  own.combine<fn::FUNCTION>(total, [&](int column, float all) { narrow(y[column], all * scale); });
}
