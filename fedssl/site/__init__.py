"""One client: what its hooks can reach, the Trainer that fits it, and what it keeps."""
