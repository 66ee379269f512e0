"""The ways in which models write tool calls: how each is recognised, read and enforced."""
