"""What programs use: Session, Conversation, Stream and load."""
