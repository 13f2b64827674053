"""Experts spread over several machines.

Rank 0, the leader, runs the model. At each MoE layer it sends the input and the router's ids round
the ring, and each follower answers with the outputs of the experts that it owns. Followers need
neither the trunk nor a KV cache, and never have to agree with the leader on what to run next.
"""
