"""Text classifiers on Hugging Face encoders."""
