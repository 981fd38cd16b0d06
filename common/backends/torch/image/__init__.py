"""Image classifiers, pretrained or trained from scratch."""
