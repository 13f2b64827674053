"""Conversations: Session, prompt reuse, tools and speculation."""
