"""Each API's shapes: from its request to a Session's, and from a reply to its events."""
