"""The look of every chart, and the plots that `--plot` saves."""
