"""A load generator. `load.drive` paces any requests through any sender, and `summary.summarize` sums them up."""
