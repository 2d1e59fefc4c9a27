"""From timings to choices: each boundary's pick, whole plans, and what to deploy."""
