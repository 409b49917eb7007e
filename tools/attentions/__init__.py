"""Checks the back end of torch.compile on the attention layers of other packages."""
