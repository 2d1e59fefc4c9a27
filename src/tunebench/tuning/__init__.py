"""From timings to choices, and the plan file that holds them."""
