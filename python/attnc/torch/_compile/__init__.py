"""The calls as ops in the graphs of torch.compile and torch.export."""
