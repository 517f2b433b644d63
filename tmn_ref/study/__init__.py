"""The paper's tables, and our own studies."""
