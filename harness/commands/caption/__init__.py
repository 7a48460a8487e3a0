"""`harness caption`: descriptions of videos and images from a vision-language model."""
