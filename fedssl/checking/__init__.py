"""What `fedssl check` tries on a machine: tiny trainings that must agree, and a timed round."""
