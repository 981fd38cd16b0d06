"""All that is specific to Flower 1.39. Nothing else imports Flower's internals."""
