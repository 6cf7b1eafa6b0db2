"""Events as the ids of a language model."""
