"""The attention backends for dense and sparse MLA that all our backends share."""
