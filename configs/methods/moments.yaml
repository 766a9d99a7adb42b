# User verification from the cohort's summed moments, for any method.
method:
  user_verification: 2
  user_vectors: moments
  user_temperature: 0.2
