"""Pools of slots, and the two cores that can keep their books. Only the Pager uses them."""
