"""A checkpoint's `config.json` or `params.json`, read as a model."""
