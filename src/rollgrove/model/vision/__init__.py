"""Images in vision-language models (VLMs): the processor, the vision tower, and images in a packed row of tokens."""
