"""What happens to an update between client and server, in small steps."""
