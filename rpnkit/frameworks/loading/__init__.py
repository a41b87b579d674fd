"""Reading what a user names: a source, a checkpoint, a list of classes."""
