"""From a prompt's tokens to a reply: sequences, the scheduler, sampling and the prefix cache."""
