algorithm: TrimmedMean
