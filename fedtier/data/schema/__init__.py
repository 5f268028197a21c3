"""From a table to a model's inputs: inferring the schema, and encoding rows by it."""
