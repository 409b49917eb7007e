"""Checks a model type of Transformers on attnc against its eager attention."""
