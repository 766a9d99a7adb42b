algorithm: Median
