// Has the tensor copy engine fetch a convolution's input as the rows of a matrix, a slab at a time.
#pragma once
#include "hopper.cuh"
#include "numbers.cuh"

struct Window {
  int im2col, slabs;  // Without im2col the input is a plain matrix.
  int down, across, top, left;
  Divisor tap_slabs, filter_width, out_width, out_height;

  // Where the window of an output pixel starts. The rows of a matrix are the columns of one image.
  DEVICE Position corner_of(int pixel) const {
    if (!im2col) return {0, pixel, 0, 0};
    const int column = out_width.split(pixel) * across - left;
    const int row = out_height.split(pixel) * down - top;
    return {0, column, row, pixel};
  }

  // A slab has SLAB channels of one filter tap. TO_BOTH is for a cluster of two blocks.
  template <int SLAB, bool TO_BOTH = false>
  DEVICE void copy(void* target, const TensorMap& x, Barrier& done, Position at, int slab) const {
    if (im2col) {
      int tap_row = slab;
      at.channel = tap_slabs.split(tap_row) * SLAB;
      const int tap_column = filter_width.split(tap_row);
      if (TO_BOTH)
        multicast_im2col(target, x, done, at, tap_column, tap_row);
      else
        copy_im2col(target, x, done, at, tap_column, tap_row);
    } else if (TO_BOTH) {
      multicast_tile(target, x, done, slab * SLAB, at.column);
    } else {
      copy_tile(target, x, done, slab * SLAB, at.column);
    }
  }
};
