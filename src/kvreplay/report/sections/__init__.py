"""Each kind of summary as a `Report`, which the terminal, the page and a notebook lay out."""
