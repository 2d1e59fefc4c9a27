"""From a plain graph of values to boundaries: folding, fusion, attention and layouts."""
