# User verification against the cohort's fresh means, for any method.
method:
  user_verification: 0.5
  user_vectors: cohort
  user_temperature: 0.2
