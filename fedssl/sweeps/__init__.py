"""Many runs: which ones a sweep file asks for, which are done, and where the rest train."""
