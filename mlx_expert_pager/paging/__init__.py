"""From the router's ids to experts in slots."""
