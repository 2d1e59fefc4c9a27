// A convolution whose output is cut into patches. A block copies the input under its patches into
// shared memory once, and its sums pass through the same memory on their way out, so that every
// global access is coalesced whatever the tensor cores' layout.
//
// IN, OUT        element types
// SLOPE, CURVE   the activation. Known here, it is short enough to be unrolled over the sums
// RESIDUAL       1 if there is one
#pragma once
#include "numbers.cuh"

// The height or the width. The pixels of a patch lie `dilation` apart, and so within it the window
// has no gaps.
struct Axis {
  int length, out_length, stride, padding;
  Divisor outputs, inputs;  // of one patch
  Divisor patches, dilation;

  // Takes this axis out of a patch's index.
  DEVICE int first_output(int& index) const {
    int place = patches.split(index);
    const int phase = dilation.split(place);
    return place * outputs.value * dilation.value + phase;
  }

  DEVICE int first_input(int output) const { return output * stride - padding; }
};

struct Convolution {
  const IN* x;         // [items, down.length, across.length, channels]
  const IN* residual;  // as y
  const float* bias;   // [columns]
  OUT* y;              // [items, down.out_length, across.out_length, columns]
  int items, channels, columns;
  Axis down, across;
};

// A block's patches in shared memory, as [patch, row, column, vector]. Pitches are in bytes.
struct Staged {
  Divisor vectors;
  int patch_pitch, row_pitch, column_pitch, vector_pitch;
  int bands;  // Threads that take the rows of one column in turn.

  DEVICE char* at(int patch, int row, int column) const {
    return dynamic_shared() + patch * patch_pitch + row * row_pitch + column * column_pitch;
  }
};

struct Block {
  Divisor patches;
  Divisor slices;  // Blocks that share the channels of the same patches.
  Staged inputs;   // in vectors of 16 bytes
  Staged sums;     // in vectors of 8 channels
};

// Copies the block's patches, with zeros around the image, and waits for these and earlier copies.
DEVICE void load_patches(const Convolution& c, const Block& b, int first_patch, int first_channel) {
  const Staged& inputs = b.inputs;
  const int count = inputs.bands * b.patches.value * c.across.inputs.value * inputs.vectors.value;
  const int step = inputs.bands * c.down.dilation.value;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    int band = i;
    const int vector = inputs.vectors.split(band), column = c.across.inputs.split(band);
    const int patch = b.patches.split(band), channel = first_channel + vector * (16 / sizeof(IN));
    int item = first_patch + patch;
    const int x =
        c.across.first_input(c.across.first_output(item)) + column * c.across.dilation.value;
    int y = c.down.first_input(c.down.first_output(item)) + band * c.down.dilation.value;
    const bool inside = item < c.items && unsigned(x) < c.across.length && channel < c.channels;
    const unsigned height = inside ? c.down.length : 0, line = c.across.length * c.channels;
    unsigned element = (item * c.down.length + y) * line + x * c.channels + channel;
    char* target = inputs.at(patch, band, column) + vector * inputs.vector_pitch;
    if (inside) await_predecessor();  // The condition keeps the work above ahead of the wait.
#pragma unroll 1
    for (int row = band; row < c.down.inputs.value;)
#pragma unroll
      for (int turn = 0; turn < 4; ++turn, row += inputs.bands) {
        if (row < c.down.inputs.value) copy_async<16>(target, c.x + element, unsigned(y) < height);
        y += step, element += step * line, target += inputs.bands * inputs.row_pitch;
      }
  }
  commit_copies();
  await_predecessor();
  await_copies<0>();
  __syncthreads();
}

template <int N>
DEVICE Floats<N> activated(const Floats<N>& sums) {
  return Activation{SLOPE, Curve(CURVE)}(sums);
}

template <int N>
DEVICE void finish(const Convolution& c, unsigned element, Floats<N> sums) {
  if constexpr (RESIDUAL) sums += load<N>(c.residual + element);
  store(c.y + element, activated(sums));
}

// Puts sums, with their bias, into a pixel in shared memory. With no residual to add, they are
// finished first, and so take less room.
template <int N>
DEVICE void stage(char* pixel, int column, const Floats<N>& sums) {
  if constexpr (RESIDUAL)
    store(reinterpret_cast<float*>(pixel) + column, sums);
  else
    store(reinterpret_cast<OUT*>(pixel) + column, activated(sums));
}

// Called by the whole block once its sums are staged.
DEVICE void store_patches(const Convolution& c, const Block& b, int first_patch, int first_column) {
  const Staged& sums = b.sums;
  const int count = sums.bands * b.patches.value * c.across.outputs.value * sums.vectors.value;
  const int step = sums.bands * c.down.dilation.value, line = c.across.out_length * c.columns;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    int band = i;
    const int vector = sums.vectors.split(band), column = c.across.outputs.split(band);
    const int patch = b.patches.split(band), channel = first_column + 8 * vector;
    int item = first_patch + patch;
    const int x = c.across.first_output(item) + column * c.across.dilation.value;
    const int top = c.down.first_output(item);
    if (item >= c.items || x >= c.across.out_length || channel >= c.columns) continue;
    const int bottom = min(top + c.down.outputs.value * c.down.dilation.value, c.down.out_length);
    int y = top + band * c.down.dilation.value;
    unsigned element = (item * c.down.out_length + y) * line + x * c.columns + channel;
    const char* source = sums.at(patch, band, column) + vector * sums.vector_pitch;
#pragma unroll 1
    for (; y < bottom; y += step, element += step * line, source += sums.bands * sums.row_pitch) {
      if constexpr (RESIDUAL)
        finish(c, element, load<8>(reinterpret_cast<const float*>(source)));
      else
        *reinterpret_cast<Pack<OUT, 8>*>(c.y + element) =
            load_raw<8>(reinterpret_cast<const OUT*>(source));
    }
  }
}
