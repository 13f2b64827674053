"""OpenAI- and Anthropic-compatible HTTP routes over a Session."""
