"""From real tensors to a launch: their checks and layouts, prepared calls, and autograd."""
