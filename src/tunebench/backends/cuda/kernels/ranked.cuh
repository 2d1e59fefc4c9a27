// A value and the row that it came from, as the kernels that put rows in order keep them.
#pragma once
#include "typed.cuh"

template <typename Key>
struct alignas(2 * sizeof(Key)) Ranked {
  Key key;
  int row;
};

// NaN counts as infinity, so that any two keys compare.
template <typename Key, typename T>
DEVICE Key key_of(T x) {
  const Key key = as<Key>(x);
  if constexpr (IS_REAL<Key>)
    if (key != key) return INFINITE;
  return key;
}
