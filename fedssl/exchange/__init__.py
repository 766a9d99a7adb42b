"""The one road between the sites and the server, and all that protects what travels on it."""
