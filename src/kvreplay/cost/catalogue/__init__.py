"""Models and GPUs: their descriptions, the built-in ones, and Hugging Face configs."""
