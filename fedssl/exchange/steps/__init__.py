"""What happens to an update between client and server: one small step a file."""
