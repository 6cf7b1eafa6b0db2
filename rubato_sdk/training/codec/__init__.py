"""Trains and fine-tunes RubatoCodec."""
